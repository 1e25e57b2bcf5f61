"""The prompted writer: a language model summarizes the votes, then writes a checklist for the query."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import TypedDict

from reward.chat import Chat
from reward.checklist.checklist import Checklist, Profile
from reward.checklist.prompts import WRITE_CHECKLIST, WRITE_PROFILE
from reward.checklist.statements import split_sentences
from reward.checklist.style import split_words
from reward.checklist.writers.generator_config import TeacherConfig
from reward.checklist.writers.probe_fitting import center_ratings
from reward.checklist.writers.protocol import ChecklistRequest, UserContext
from reward.checklist.writers.structured_output import (
    MAX_TOKENS,
    StructuredChecklistGenerator,
    create_sampling_params,
)
from reward.data import Feedback
from reward.data.history import PreferenceWindow
from reward.hashing import compute_hash, derive_seed
from reward.models.generation_shards import get_shard_size
from reward.models.protocol import Generation, GenerationRequest, LanguageModel
from reward.models.truncation import truncate_fields, truncate_middle
from reward.storage.cache import ResultCache

QUOTATION_WORDS = 4
MAX_PROFILE_TOKENS = 256
MAX_VOTE_FIELD_CHARACTERS = 2000  # for each query and response in a history
CRITERION_FIELDS = ("evidence", "criterion", "label")
# The criteria of the example in `WRITE_CHECKLIST`, and what a profile must mention for them to apply.
SUBJECTS_BY_EXAMPLE = {
    "The response suggests trips that cost little.": "trips",
    "The response sounds cheerful.": "cheerful",
}


class _CachedProfile(TypedDict):
    text: str
    cuts: list[str]


def describe_feedback(history: PreferenceWindow) -> list[dict[str, str]]:
    """Return each record's texts by tag, oldest first.

    The query is the user's last message alone, so that an operator's system prompt never reaches a profile.
    """
    entries: list[tuple[Feedback, dict[str, str]]] = [
        (vote, {"chosen": vote.chosen, "rejected": vote.rejected}) for vote in history.items
    ]
    for rating, value in zip(history.ratings, center_ratings(history.ratings), strict=True):
        entries.append((rating, {"liked" if value >= 0 else "disliked": rating.response}))
    for statement in history.statements:
        reaction = {"response": statement.response, "user_comment": statement.text}
        entries.append((statement, {tag: text for tag, text in reaction.items() if text}))

    described = []
    for record, texts in sorted(entries, key=lambda entry: entry[0].timestamp or 0.0):
        user_messages = [message["content"] for message in record.prompt if message["role"] == "user"]
        described.append({"query": user_messages[-1], **texts} if user_messages else texts)
    return described


def remove_quotations(profile: str, history: PreferenceWindow) -> str:
    """Remove the sentences that quote `history`, from a profile that other users will be given."""
    quoted_ngrams = set()
    for texts in describe_feedback(history):
        for text in texts.values():
            quoted_ngrams |= _list_ngrams(text)
    sentences = split_sentences(profile)
    return " ".join(sentence for sentence in sentences if _list_ngrams(sentence).isdisjoint(quoted_ngrams))


def remove_example_criteria(checklist: Checklist) -> Checklist:
    """Remove the criteria that a model copied from its prompt's example, unless the profile supports them."""
    profile = checklist.profile.casefold()
    copies = {criterion for criterion, subject in SUBJECTS_BY_EXAMPLE.items() if subject not in profile}
    criteria = tuple(item for item in checklist.criteria if item.criterion not in copies)
    if len(criteria) == len(checklist.criteria):
        return checklist
    return replace(checklist, criteria=criteria, cuts=(*checklist.cuts, "copied criteria"))


def _list_ngrams(text: str) -> set[tuple[str, ...]]:
    words = split_words(text)
    return {
        tuple(words[start : start + QUOTATION_WORDS]) for start in range(len(words) - QUOTATION_WORDS + 1)
    }


class PromptedWriter:
    """Prompts a language model for a user's profile, and then for a checklist from that profile.

    Args:
        model: An instruction-tuned language model.
        max_criteria: The maximum number of criteria in a checklist.
        num_checklists: The number of checklists sampled for each query, whose criteria are all kept.
    """

    def __init__(self, model: LanguageModel, max_criteria: int = 6, num_checklists: int = 1) -> None:
        self.model = model
        self.max_criteria = max_criteria
        self._max_prompt_tokens = min(MAX_TOKENS, model.context_length) - MAX_PROFILE_TOKENS
        self._generator = StructuredChecklistGenerator(
            model,
            WRITE_CHECKLIST,
            max_criteria,
            CRITERION_FIELDS,
            require_prefix=True,
            num_checklists=num_checklists,
        )
        self._profile_fingerprint = compute_hash(model.fingerprint, WRITE_PROFILE.fingerprint)
        self.fingerprint = compute_hash(self._profile_fingerprint, self._generator.fingerprint)

    def profiles(
        self, user_contexts: Sequence[UserContext], cache: ResultCache, seed: int | None = None
    ) -> list[Profile | None]:
        """Write a profile for each user context that does not provide one.

        Args:
            user_contexts: The users' preference data.
            cache: The cache for generated profiles.
            seed: The sampling seed. If None, decoding is greedy.

        Returns:
            One profile per user context, or None where generation failed.
        """

        def get_cache_key(history: PreferenceWindow) -> object:
            return self._profile_fingerprint, seed, history.key

        histories = [context.votes or context.population for context in user_contexts]
        needed = [
            bool(history) and not context.profile
            for history, context in zip(histories, user_contexts, strict=True)
        ]
        compute_shard = partial(self._generate_records, seed=seed)
        needed_histories = list(compress(histories, needed))
        # The rows of a user repeat one history, which is computed once.
        distinct_count = len({history.key for history in needed_histories})
        shard_size = get_shard_size(self.model, distinct_count)
        records = cache.get_or_compute("profiles", needed_histories, get_cache_key, compute_shard, shard_size)
        generated = map(_build_profile, records)
        profiles: list[Profile | None] = []
        for context, is_needed in zip(user_contexts, needed, strict=True):
            profile = next(generated) if is_needed else Profile(context.profile)
            if profile is not None and is_needed and not context.votes:
                profile = replace(profile, text=remove_quotations(profile.text, context.population))
            profiles.append(profile)
        return profiles

    def write(self, requests: Sequence[ChecklistRequest], cache: ResultCache) -> list[Checklist | None]:
        """Write a checklist for each request, or None where generation failed."""
        profiles = self.profiles([request.person for request in requests], cache)
        variables = [{"query": request.query} for request in requests]
        checklists = self._generator.generate_checklists(profiles, variables, cache)
        return [checklist and remove_example_criteria(checklist) for checklist in checklists]

    def get_teacher_config(self) -> TeacherConfig:
        """Return the keys of generator.json for a generator that this writer teaches."""
        return {"fields": list(CRITERION_FIELDS), "teacher": self.model.name}

    def release(self) -> None:
        """Free the model's weights until they are next needed."""
        self.model.release()

    def _generate_records(
        self, histories: list[PreferenceWindow], seed: int | None
    ) -> list[_CachedProfile | None]:
        prompts = [self._build_profile_prompt(history) for history in histories]
        requests = [GenerationRequest(chat, seed=derive_seed(seed, chat)) for chat, _ in prompts]
        generations = self.model.generate(requests, create_sampling_params(MAX_PROFILE_TOKENS, seed))
        return [
            _parse_record(generation, is_history_truncated)
            for [generation], (_, is_history_truncated) in zip(generations, prompts, strict=True)
        ]

    def _build_profile_prompt(self, history: PreferenceWindow) -> tuple[Chat, bool]:
        """Return the prompt with as many of the latest votes as fit, and whether anything was truncated."""
        full_votes = describe_feedback(history)
        votes = []
        for fields in full_votes:
            votes.append(
                {name: truncate_middle(text, MAX_VOTE_FIELD_CHARACTERS) for name, text in fields.items()}
            )

        votes = self._drop_oldest_votes(votes)
        if len(votes) == 1:
            votes = [self._truncate_vote(votes[0])]
        return WRITE_PROFILE(votes=votes), votes != full_votes

    def _drop_oldest_votes(self, votes: list[dict[str, str]]) -> list[dict[str, str]]:
        """Return the longest suffix of `votes` that fits in the prompt, or else the last vote."""

        def suffix_fits(start: int) -> bool:
            return self._count_prompt_tokens(votes[start:]) <= self._max_prompt_tokens

        start = bisect_left(range(len(votes) - 1), True, key=suffix_fits)
        return votes[start:]

    def _truncate_vote(self, vote: dict[str, str]) -> dict[str, str]:
        min_characters = dict.fromkeys(vote, self._max_prompt_tokens // 4)
        truncated_vote, _ = truncate_fields(
            vote, min_characters, lambda fields: self._count_prompt_tokens([fields]), self._max_prompt_tokens
        )
        return truncated_vote

    def _count_prompt_tokens(self, votes: list[dict[str, str]]) -> int:
        return self.model.count_tokens([WRITE_PROFILE(votes=votes)])[0]


def _parse_record(generation: Generation, is_history_truncated: bool) -> _CachedProfile | None:
    text = generation.text.strip()
    if not text or generation.failure:
        return None
    truncated_fields = []
    if is_history_truncated:
        truncated_fields.append("history")
    if not generation.finished:
        truncated_fields.append("profile")
    return {"text": text, "cuts": truncated_fields}


def _build_profile(record: _CachedProfile | None) -> Profile | None:
    if record is None:
        return None
    return Profile(record["text"], tuple(record["cuts"]))
