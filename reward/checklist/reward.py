"""`ChecklistReward`: P-Check as a reward function for TRL's trainers."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from reward.checklist.checklist import LABELS, MAX_CRITERIA, Checklist, Profile
from reward.checklist.criterion_scorer import score_criteria
from reward.checklist.judges import Judge, JudgeInput, Verdict, load_judge
from reward.checklist.judges.caching import judge_with_cache
from reward.checklist.judges.loading import JudgeKind
from reward.checklist.judges.protocol import call_judge, get_capabilities
from reward.checklist.model_sources import ModelSources
from reward.checklist.overrides import Override, load_overrides
from reward.checklist.resolver import Basis, ChecklistResolver, ResolvedRow
from reward.checklist.response_scorer import ChecklistRow, ResponseScorer
from reward.checklist.saved_arguments import SavedArguments
from reward.checklist.scoring import NO_CHECKLIST_FAILURE
from reward.checklist.team_criteria import load_team_criteria
from reward.checklist.weighting import PAPER_WEIGHTS
from reward.checklist.writers import ChecklistRequest, UserContext
from reward.checklist.writers.loading import WriterSource, load_writer
from reward.checklist.writers.open_criteria import OpenCriteriaWriter
from reward.contract import RewardCounter, Row, TrlReward, build_rows, parse_rows
from reward.data import load_feedback
from reward.data.fields import parse_row_prompt
from reward.data.history import PreferenceHistory
from reward.data.sources import Source
from reward.errors import InputError, check_minimum
from reward.explanation import Explanation
from reward.hashing import compute_hash
from reward.models.device import DTypeLike
from reward.models.embedding import Embedder
from reward.models.protocol import LanguageModel
from reward.quality.assessment import count_assessments
from reward.quality.floor import QualityFloor, load_quality_floor
from reward.saving.manifest import ChecklistComponent
from reward.saving.saver import RewardSaver
from reward.saving.stored_feedback import load_optional_feedback
from reward.storage.cache import ResultCache


class ChecklistReward(TrlReward):
    """Scores each completion from 0 to 1 against a checklist written for its user and query.

    A writer turns a user's votes (pairwise preferences) into a profile, and into a checklist for each query.
    A judge scores the completion on each criterion, and the reward is the weighted mean of those scores.
    Model weights load on first use.

    Pass the reward to a TRL trainer as `reward_funcs`, or call it directly. These dataset columns determine a
    row's checklist:

    - `checklist`: criteria, as strings or as dicts with `criterion` and, optionally, `label` and `avoid`. A
      row that has them needs nothing else.
    - `profile`: what the user has stated. It combines with their votes.
    - `history`: the user's votes, as dicts with `prompt`, `chosen` and `rejected`.
    - `user_id`: a user in the `history` argument, if the row has no `history`. A missing or unknown ID gets
      the population's checklist.

    Args:
        judge: The model that scores criteria: a Hub ID, a local directory, `"vllm:NAME"`, the URL of an
            OpenAI-compatible server, a `LanguageModel` or a `Judge`.
        writer: What turns votes into profiles and checklists: `"probe"` (a linear probe, with no language
            model), `"prompted"` (the judge's language model), `"catalog"` (the built-in list of criteria), a
            YAML or JSON catalog file, a trained generator, another language model to prompt, or a `Writer`.
            Defaults to `"prompted"` if the judge has a language model, else to `"probe"`.
        history: The votes of all users: a file, a Hub dataset or records, with `user_id`, `prompt`,
            `chosen`, `rejected` and, optionally, `timestamp`.
        judge_kind: How `judge` scores: `"label"` (the probability of Yes against No), `"one-call"` (generated
            scores from 1 to 10) or `"entailment"` (an NLI classifier). `"auto"` selects `"entailment"` for
            an NLI model, else `"label"` if the model returns log-probabilities, else `"one-call"`.
        dtype: The dtype of a judge or writer that is loaded by name. The default depends on the device.
        team_criteria: Criteria for every user, or a YAML file of them. A completion that fails one ranks
            below every completion that passes them all.
        overrides: Maps user IDs to `pin`, `remove`, `relabel` and `profile` edits, or a YAML file that does.
        weights: The weights of Essential, Important and Optional criteria.
        max_criteria: The maximum number of criteria in a written checklist. A trained generator uses the
            value that it was trained with.
        max_history: The maximum number of votes used per user. The most recent are used.
        history_folds: The number of folds into which a user's prompts are split. A prompt that has votes is
            judged with the votes of the other folds, so its labels never leak into its checklist. If the
            votes have timestamps, earlier votes are used instead.
        population: The votes that represent the population, in the same forms as `history`. Defaults to
            `history`.
        population_size: The maximum number of votes sampled from `population`.
        max_failure_rate: The fraction of failed judgments above which scoring raises `JudgmentError`. A
            failed judgment has the reward None.
        cache: A directory that stores the writer's results across runs and shares them between ranks. By
            default they are cached in memory only.
        cache_scores: Whether to cache the judge's scores too. Use it when completions recur.
        name: The name in trainer logs, as in `rewards/checklist/mean`.
        open_criteria: Whether what a user states becomes criteria in their own words. If False, the writer
            reads a stated profile instead of the votes, as in the paper. A `Writer` object always gets both.
        num_checklists: The number of checklists that a prompted writer samples for each query. The reward is
            the weighted mean over all their criteria. With 1, decoding is greedy.
        quality_floor: Whether a completion that is off topic, incoherent, empty of content, an echo or the
            refusal of a harmless request ranks below every answer, and padding adds no reward. A
            `QualityFloor` shares its models.

    Raises:
        InputError: If an argument is out of range, or a file or model cannot be used.

    Example:
        ```python
        from alignment import sample
        from reward import ChecklistReward

        reward = ChecklistReward("MoritzLaurer/deberta-v3-base-zeroshot-v2.0", history=sample.VOTES)
        prompts = ["How do I make tea?"] * 2
        completions = ["1. Boil water.\\n2. Add the leaves.\\n3. Pour.", "Which tea do you have?"]
        user_ids = ["likes-lists"] * 2

        rewards = reward(prompts, completions, user_id=user_ids)  # the numbered list scores higher
        explanations = reward.explain(prompts, completions, user_id=user_ids)  # with each criterion's score
        ```
    """

    columns = ("user_id", "history", "profile", "checklist", "tools")
    has_unit_range = True

    def __init__(
        self,
        judge: str | Path | LanguageModel | Judge,
        writer: WriterSource = None,
        history: Source | None = None,
        *,
        judge_kind: JudgeKind = "auto",
        dtype: DTypeLike = None,
        team_criteria: str | Path | Sequence[Any] = (),
        overrides: str | Path | Mapping[str, Any] | None = None,
        weights: Sequence[float] = PAPER_WEIGHTS,
        max_criteria: int = 6,
        max_history: int = 64,
        history_folds: int = 2,
        population: Source | None = None,
        population_size: int = 128,
        max_failure_rate: float = 0.2,
        cache: str | Path | ResultCache | None = None,
        cache_scores: bool = False,
        name: str = "checklist",
        open_criteria: bool = True,
        num_checklists: int = 1,
        quality_floor: bool | QualityFloor = True,
    ) -> None:
        super().__init__(name, max_failure_rate)
        if len(weights) != len(LABELS) or not all(0 < weight < math.inf for weight in weights):
            raise InputError(
                f"`weights` must have one positive, finite number for each of {LABELS}, got {weights!r}."
            )
        check_minimum("max_criteria", max_criteria, minimum=1)
        check_minimum("max_history", max_history, minimum=1)
        check_minimum("population_size", population_size, minimum=1)
        check_minimum("history_folds", history_folds, minimum=2)
        check_minimum("num_checklists", num_checklists, minimum=1)
        if num_checklists * max_criteria > MAX_CRITERIA:
            raise InputError(
                f"`num_checklists` times `max_criteria` must be at most {MAX_CRITERIA}, "
                f"got {num_checklists} * {max_criteria}."
            )

        # Files are read before models are resolved, so that an invalid file fails early.
        self.weights = dict(zip(LABELS, weights, strict=True))
        self.team_criteria = load_team_criteria(team_criteria)
        user_votes = () if history is None else load_optional_feedback(history)
        population_votes = None if population is None else load_optional_feedback(population)
        self.history = PreferenceHistory(
            user_votes, max_history, population_size, history_folds, population_votes
        )
        overrides_by_user = load_overrides(overrides)

        self._saved_arguments = SavedArguments(
            ModelSources(judge, writer, judge_kind, dtype).resolve_paths(),
            {
                "max_criteria": max_criteria,
                "max_history": max_history,
                "history_folds": history_folds,
                "population_size": population_size,
                "open_criteria": open_criteria,
                "num_checklists": num_checklists,
            },
            len(user_votes),
            None if population_votes is None else list(population_votes),
        )

        self.judge = load_judge(judge, judge_kind, dtype)
        self._embedder = Embedder()
        self.cache = cache if isinstance(cache, ResultCache) else ResultCache(cache)
        self.cache_scores = cache_scores
        self.writer = load_writer(
            writer, self.judge, dtype, max_criteria, embedder=self._embedder, num_checklists=num_checklists
        )
        self._full_writer = self.writer
        if open_criteria and self.writer is not writer:
            split_clauses = get_capabilities(self.judge).response_only
            self._full_writer = OpenCriteriaWriter(self.writer, self._embedder, split_clauses=split_clauses)
        self._resolver = ChecklistResolver(self._full_writer, self.history, self.cache, overrides_by_user)
        population_feedback = user_votes if population_votes is None else population_votes
        self.quality_floor = load_quality_floor(
            quality_floor, population_feedback, self._embedder, self.judge
        )

    def prepare(self, rows: Iterable[Row]) -> list[Checklist | None]:
        """Validate a dataset and write its checklists in batches. Call it before training.

        Args:
            rows: Every row of the dataset, each with `prompt` and the columns that identify its user.

        Returns:
            One checklist per row, or None where none could be written.

        Raises:
            InputError: If a row is invalid, or no `user_id` matches a user in `history`.
            JudgmentError: If the fraction of rows without a checklist exceeds `max_failure_rate`.
        """
        with self._lock:
            resolved_rows = self._resolver.resolve_rows(list(rows), is_full_dataset=True)
            checklists = self._resolver.resolve_checklists(resolved_rows, batched=True)
        self._check_failure_rate([checklist is None for checklist in checklists], NO_CHECKLIST_FAILURE)
        return checklists

    def add_votes(self, votes: Source) -> None:
        """Add votes to their users' histories. Duplicates are ignored, and the population does not change.

        Args:
            votes: New votes, in the same forms as `history`.
        """
        with self._lock:
            self.history.add(load_feedback(votes))

    def get_bases(self, rows: Iterable[Row]) -> list[Basis]:
        """Return the source of each row's checklist: "checklist", "profile", "history" or "population"."""
        return self._resolver.get_bases(list(rows))

    def write_user_profiles(self, user_ids: Sequence[str | None]) -> list[Profile | None]:
        """Write each user's profile from all of their votes.

        Args:
            user_ids: Users in `history`. None stands for the population.

        Returns:
            One profile per user, or None where the writer failed.
        """
        return self._resolver.write_user_profiles(user_ids)

    def write_profiles(self, user_contexts: Sequence[UserContext]) -> list[Profile | None]:
        """Write a profile for each user context, or None where the writer fails. Overrides do not apply."""
        return self._full_writer.profiles(user_contexts, self.cache)

    def write_checklists(self, requests: Sequence[ChecklistRequest]) -> list[Checklist | None]:
        """Write a checklist for each request, or None where the writer fails. Overrides do not apply."""
        return self._full_writer.write(requests, self.cache)

    def write_user_checklist(self, user_id: str | None, request: ChecklistRequest) -> Checklist | None:
        """Write a request's checklist, with the user's `pin`, `remove` and `relabel`. None is a failure."""
        row = ResolvedRow(user_id, request, "history")
        with self._lock:
            return self._resolver.resolve_checklists([row], batched=False)[0]

    def get_override_profile(self, user_id: str | None) -> str:
        """Return the profile that `overrides` sets for a user, which is empty if there is none."""
        return self._resolver.get_override_profile(user_id)

    def replace_weights(self, weights: Sequence[float]) -> ChecklistReward:
        """Return a copy with other label weights, which shares this reward's models, cache and counters.

        Args:
            weights: The weights of Essential, Important and Optional criteria.
        """
        reward = copy(self)
        reward.weights = dict(zip(LABELS, weights, strict=True))
        return reward

    def replace_judge(self, judge: Judge) -> ChecklistReward:
        """Return a copy that scores the same checklists with `judge`, sharing the cache and counters."""
        reward = copy(self)
        reward.judge = judge
        models = ModelSources(judge, self._full_writer, "auto", None)
        reward._saved_arguments = replace(self._saved_arguments, models=models)
        return reward

    def without_constraints(self) -> ChecklistReward:
        """Return a copy with no quality floor or team criteria, sharing the models, cache and counters."""
        reward = copy(self)
        reward.quality_floor = None
        reward.team_criteria = ()
        return reward

    def judge_team_criteria(self, rows: Sequence[Row]) -> list[list[Verdict]]:
        """Return, for each row with `prompt` and `answer`, the verdicts that `apply_team_criteria` takes."""
        prompts = parse_rows(rows, parse_row_prompt)
        with self._lock:
            return self._create_scorer().judge_team_criteria(prompts, [row["answer"] for row in rows])

    @contextmanager
    def disable_score_cache(self) -> Iterator[None]:
        """Do not cache scores inside the block, for completions that will not recur."""
        previous_value = self.cache_scores
        self.cache_scores = False
        try:
            yield
        finally:
            self.cache_scores = previous_value

    @property
    def unused_override_count(self) -> int:
        """The number of `remove` and `relabel` overrides that have matched no criterion so far."""
        return len(self._resolver.unused_overrides)

    @property
    def checklist_reward(self) -> ChecklistReward:
        """This reward."""
        return self

    @property
    def fingerprint(self) -> str:
        """A hash of everything that the rewards depend on."""
        components = (self.judge.fingerprint, self._full_writer.fingerprint, self.history.key)
        floor_fingerprint = None if self.quality_floor is None else self.quality_floor.fingerprint
        return compute_hash(
            components, self.weights, self.team_criteria, self._resolver.overrides, floor_fingerprint
        )

    def release(self) -> None:
        """Free the weights of the judge, the writer and the quality floor until they are next needed."""
        self.judge.release()
        self.writer.release()
        self._embedder.release()
        if self.quality_floor is not None:
            self.quality_floor.release()

    @property
    def overrides(self) -> dict[str, Override]:
        """The overrides by user ID."""
        return self._resolver.overrides

    def to_component(self, saver: RewardSaver) -> ChecklistComponent:
        """Write this reward's files with `saver`, and return its entry in `reward.json`."""
        with self._lock:
            return self._saved_arguments.build_component(self, saver)

    def _judge(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        include_details: bool,
        columns: dict[str, Any],
    ) -> list[Explanation]:
        rows = build_rows(prompts, completions, columns, self.columns)
        resolved_rows = self._resolver.resolve_rows(rows)
        for resolved_row in resolved_rows:
            self.counters.add(RewardCounter.BASIS, detail=resolved_row.basis)
        checklists = self._resolver.resolve_checklists(resolved_rows, batched=False)

        checklist_rows = []
        for row, resolved_row, checklist in zip(rows, resolved_rows, checklists, strict=True):
            query = resolved_row.request.query
            checklist_rows.append(
                ChecklistRow(parse_row_prompt(row), query, row["answer"], checklist, resolved_row.basis)
            )
        explanations = self._create_scorer().explain_rows(checklist_rows)
        count_assessments(explanations, self.counters)
        return explanations

    def _create_scorer(self) -> ResponseScorer:
        score = partial(score_criteria, judge=self._call_judge, embedder=self._embedder)
        cache = self.cache if self.cache_scores else None
        return ResponseScorer(score, self.weights, self.team_criteria, self.quality_floor, cache)

    def _call_judge(self, inputs: Sequence[JudgeInput]) -> list[Verdict]:
        if self.cache_scores:
            return judge_with_cache(self.judge, inputs, self.cache, counters=self.counters)
        return call_judge(self.judge, inputs, self.counters)
