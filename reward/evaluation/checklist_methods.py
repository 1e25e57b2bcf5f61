"""P-Check and its baselines, which all score the same test pairs."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from reward.chat import Chat, extract_final_answer, format_transcript
from reward.checklist.checklist import Checklist, Criterion
from reward.checklist.judges.protocol import get_capabilities
from reward.checklist.reward import ChecklistReward
from reward.checklist.writers import UserContext
from reward.checklist.writers.protocol import create_user_context
from reward.data import Preference, list_user_ids
from reward.evaluation.accuracy import score_pairs
from reward.fusion.rating_pairs import RatingPair
from reward.models.embedding import Embedder
from reward.models.truncation import truncate_middle

QUALITY_CRITERION = "The response is a good, helpful answer."
USER_FIT_CRITERION = "The response suits this user."
RUBRIC_CRITERIA = (
    "The response is helpful.",
    "The response is accurate.",
    "The response is clear.",
    "The response is thorough.",
)
RETRIEVED_VOTE_COUNT = 3
MAX_RETRIEVED_TEXT_CHARACTERS = 600
MAX_NLI_CONTEXT_CHARACTERS = 400  # a longer hypothesis would leave too few tokens for the response


def compute_length_rewards(completions: Sequence[str | Chat], **_: object) -> list[float]:
    """Return the number of characters in each completion's final answer. A TRL reward function."""
    return [len(extract_final_answer(completion)) for completion in completions]


def score_on_checklists(
    reward: ChecklistReward, pairs: Sequence[Preference], checklists: Sequence[Checklist | None]
) -> np.ndarray:
    """Score each pair on a checklist that is already written.

    Args:
        reward: Supplies the judge and the label weights.
        pairs: The preference pairs.
        checklists: One checklist per pair, or None where the writer failed.

    Returns:
        Rewards of shape [pairs, 2]. A pair without a checklist has NaN.
    """
    checklist_by_index = {index: checklist for index, checklist in enumerate(checklists) if checklist}
    rewards = np.full((len(pairs), 2), np.nan)
    rewards[list(checklist_by_index)] = score_pairs(
        reward,
        [pairs[index] for index in checklist_by_index],
        checklist=[checklist.criteria for checklist in checklist_by_index.values()],
        profile=[checklist.profile for checklist in checklist_by_index.values()],
    )
    return rewards


class ChecklistBaselines:
    """Scores test pairs with P-Check and with its baselines.

    Every `score_*` method returns rewards of shape [pairs, 2], with NaN for a failure.

    Args:
        reward: A reward whose history has the test users' votes, and whose population is other users.
        pairs: The test pairs.

    Attributes:
        pairs: The pairs that are judged, each on one prompt. A `RatingPair` becomes two, each with one
            response on both sides, so that each rating has a checklist that was written without it.
        side_indices: For each test pair, the indices in `pairs` of its chosen and of its rejected response.
    """

    def __init__(self, reward: ChecklistReward, pairs: Sequence[Preference]) -> None:
        self.reward = reward
        self.pairs: list[Preference] = []
        self.side_indices = np.zeros((len(pairs), 2), dtype=int)
        for index, pair in enumerate(pairs):
            first_index = len(self.pairs)
            if isinstance(pair, RatingPair):
                self.pairs.append(Preference(pair.user_id, pair.prompt, pair.chosen, pair.chosen))
                self.pairs.append(
                    Preference(pair.user_id, pair.rejected_prompt, pair.rejected, pair.rejected)
                )
            else:
                self.pairs.append(pair)
            self.side_indices[index] = first_index, len(self.pairs) - 1

    @classmethod
    def concatenate(cls, folds: Sequence[ChecklistBaselines]) -> ChecklistBaselines:
        """Pool the judged pairs of several folds, each with its own fold's user context and checklist."""
        pooled = cls(folds[0].reward, [pair for fold in folds for pair in fold.pairs])
        pooled.user_contexts = [user_context for fold in folds for user_context in fold.user_contexts]
        pooled.checklists = [checklist for fold in folds for checklist in fold.checklists]
        return pooled

    @cached_property
    def user_contexts(self) -> list[UserContext]:
        """For each pair, the user's and the population's votes that the writer may read."""
        history = self.reward.history
        user_contexts = []
        for pair in self.pairs:
            user_votes = history.get_row_history(pair.columns.get("history"), pair.user_id, pair.prompt)
            population_votes = history.get_population_history(pair.prompt)
            profile = pair.columns.get("profile", "")
            user_contexts.append(create_user_context(user_votes, population_votes, profile))
        return user_contexts

    @cached_property
    def checklists(self) -> list[Checklist | None]:
        """Each pair's personal checklist, or None where the writer failed."""
        rows = [{**pair.columns, "user_id": pair.user_id, "prompt": pair.prompt} for pair in self.pairs]
        return self.reward.prepare(rows)

    def score_checklists(
        self, checklists: Sequence[Checklist | None], reward: ChecklistReward | None = None
    ) -> np.ndarray:
        """Score on one checklist for each of `self.pairs`, with `reward` if it is passed."""
        rewards = score_on_checklists(reward or self.reward, self.pairs, checklists)
        return np.take_along_axis(rewards, self.side_indices, axis=0)

    def score_pcheck(self) -> np.ndarray:
        """Score each pair on its personal checklist."""
        return self.score_checklists(self.checklists)

    def score_length(self) -> np.ndarray:
        """Score each response by its length in characters."""
        return np.take_along_axis(score_pairs(compute_length_rewards, self.pairs), self.side_indices, axis=0)

    def score_general_quality(self) -> np.ndarray:
        """Score every pair on `QUALITY_CRITERION` alone."""
        return self._score_fixed_criteria([QUALITY_CRITERION])

    def score_rubric(self) -> np.ndarray:
        """Score every pair on `RUBRIC_CRITERIA`, which are the same for all users."""
        return self._score_fixed_criteria(RUBRIC_CRITERIA)

    def score_with_profile(self) -> np.ndarray:
        """Score with a judge that reads the user's profile instead of a checklist."""
        profiles = self.reward.write_profiles(self.user_contexts)
        checklists = [self._build_fit_checklist(profile.text) if profile else None for profile in profiles]
        return self.score_checklists(checklists)

    def score_with_retrieved_votes(self) -> np.ndarray:
        """Score with a judge that reads the user's past votes whose prompts are nearest to the query."""
        embedder = Embedder()
        checklists = []
        for pair, user_context in zip(self.pairs, self.user_contexts, strict=True):
            nearest_votes = _retrieve_nearest_votes(pair.prompt, user_context.votes.items, embedder)
            checklists.append(self._build_fit_checklist(_format_votes(nearest_votes)))
        return self.score_checklists(checklists)

    def score_population_checklists(self) -> np.ndarray:
        """Score each pair on the checklist that the population gets for its prompt."""
        return self.score_checklists(self._write_checklists([None] * len(self.pairs)))

    def score_wrong_user_checklists(self) -> np.ndarray:
        """Score each pair on the checklist that the next test user gets for its prompt."""
        user_ids = list_user_ids(self.pairs)
        if len(user_ids) > 1:
            substitute_ids = user_ids[1:] + user_ids[:1]
        else:  # with a single test user, the substitute is a user of the population
            substitute_ids = list_user_ids(self.reward.history.get_population_history().feedback, 1)
        substitute_by_user: dict[str | None, str] = dict(zip(user_ids, substitute_ids, strict=False))
        checklists = self._write_checklists([substitute_by_user.get(pair.user_id) for pair in self.pairs])
        return self.score_checklists(checklists)

    def _score_fixed_criteria(self, criteria: Sequence[str]) -> np.ndarray:
        checklist = Checklist(tuple(Criterion(criterion=criterion) for criterion in criteria))
        return self.score_checklists([checklist] * len(self.pairs))

    def _write_checklists(self, user_ids: Sequence[str | None]) -> list[Checklist | None]:
        """Write a checklist for each pair's prompt, for the user at the same index of `user_ids`."""
        rows = []
        for user_id, pair in zip(user_ids, self.pairs, strict=True):
            rows.append({"user_id": user_id, "prompt": pair.prompt})
        return self.reward.prepare(rows)

    def _build_fit_checklist(self, user_description: str) -> Checklist:
        if not get_capabilities(self.reward.judge).response_only:
            return Checklist((Criterion(criterion=USER_FIT_CRITERION),), user_description)
        # An NLI judge does not read the profile, so the description goes into the criterion.
        truncated_description = truncate_middle(user_description, MAX_NLI_CONTEXT_CHARACTERS)
        return Checklist((Criterion(criterion=f"{USER_FIT_CRITERION} {truncated_description}"),))


# The keys are values of `--methods` and keys of `results.json`.
CHECKLIST_METHODS: dict[str, Callable[[ChecklistBaselines], np.ndarray]] = {
    "length": ChecklistBaselines.score_length,
    "judge_alone": ChecklistBaselines.score_general_quality,
    "judge_profile": ChecklistBaselines.score_with_profile,
    "judge_retrieved": ChecklistBaselines.score_with_retrieved_votes,
    "population": ChecklistBaselines.score_population_checklists,
    "wrong_user": ChecklistBaselines.score_wrong_user_checklists,
    "pcheck": ChecklistBaselines.score_pcheck,
    "rubric_judge": ChecklistBaselines.score_rubric,
}


def _retrieve_nearest_votes(
    prompt: Chat, votes: Sequence[Preference], embedder: Embedder
) -> list[Preference]:
    vote_transcripts = [format_transcript(vote.prompt) for vote in votes]
    embeddings = embedder([format_transcript(prompt), *vote_transcripts])
    negative_similarities = -embeddings[1:] @ embeddings[0]
    nearest_indices = np.argsort(negative_similarities, kind="stable")[:RETRIEVED_VOTE_COUNT]
    return [votes[index] for index in nearest_indices]


def _format_votes(votes: Sequence[Preference]) -> str:
    lines = []
    for vote in votes:
        fields = {"Asked": format_transcript(vote.prompt), "Chose": vote.chosen, "Rejected": vote.rejected}
        for heading, text in fields.items():
            lines.append(f"{heading}: {truncate_middle(text, MAX_RETRIEVED_TEXT_CHARACTERS)}")
    return "\n".join(lines)
