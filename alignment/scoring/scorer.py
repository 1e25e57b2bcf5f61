"""The stages that use a reward: writing checklists for queries, and scoring completions."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

from alignment.config.arguments import RewardArguments
from alignment.run.counters import RunCounter
from alignment.run.resources import RunResources
from alignment.run.usage import Stage, measure_stage
from alignment.scoring.factory import build_rewards
from alignment.training.memory_check import validate_reward_memory
from reward import ChecklistReward
from reward.chat import Chat
from reward.checklist.checklist import Checklist, parse_criteria
from reward.checklist.judges.protocol import JudgeCounter
from reward.checklist.prompts import with_profile
from reward.contract import RewardFunction, Row, parse_rows
from reward.data import Feedback, Query, fields
from reward.data.history import PreferenceHistory
from reward.explanation import Explanation
from reward.functions import call_reward_function, find_checklist_reward
from reward.hashing import compute_hash
from reward.models.protocol import Generation

SCORING_BATCH_SIZE = 4096  # The reward checks its failure rate after each batch.
CACHE_SHARD_SIZE = 64
TASK_COLUMNS = ("user_id", "prompt", "tools", "checklist", "profile")


@dataclass(frozen=True)
class Task:
    """A user's query with its checklist.

    Attributes:
        query: The user ID and the prompt.
        checklist: The criteria, and the profile that they were written from.
        columns: The input row's other columns, which are passed on to the reward.
    """

    query: Query
    checklist: Checklist
    columns: Row = field(default_factory=dict, repr=False)

    @property
    def profile(self) -> str:
        """The user's profile."""
        return self.checklist.profile

    @property
    def chat(self) -> Chat:
        """The policy's input: the prompt, with the profile in its system message."""
        return with_profile(self.query.prompt, self.profile)

    def to_row(self) -> dict[str, Any]:
        """Return the task as an input row of a reward."""
        criteria = [criterion.to_dict() for criterion in self.checklist.criteria]
        return {**self.columns, **self.query.to_dict(), "profile": self.profile, "checklist": criteria}


class Scorer:
    """Runs a TRL-style reward, with caching, counting and model memory management.

    Args:
        reward: The reward function.
        checklist_reward: Writes the profiles and checklists. Defaults to the one in `reward`, if it has one.
        resources: The run's cache, counters and model memory. Defaults to new ones, in memory.
    """

    def __init__(
        self,
        reward: RewardFunction,
        checklist_reward: ChecklistReward | None = None,
        resources: RunResources | None = None,
    ) -> None:
        self.reward = reward
        self.checklist_reward = checklist_reward or find_checklist_reward(reward)
        self.resources = resources or RunResources()
        self.cache = self.resources.cache
        self.counters = self.resources.counters
        self.history = self.checklist_reward.history if self.checklist_reward else PreferenceHistory(())

    @classmethod
    @measure_stage(Stage.REWARD_SELECTION)
    def from_arguments(
        cls,
        args: RewardArguments,
        history: Sequence[Feedback],
        resources: RunResources,
        population: Sequence[Feedback] | None = None,
        replace_saved_history: bool = False,
    ) -> Scorer:
        """Build the scorer that a command's options specify.

        Args:
            args: The reward options.
            history: The feedback that profiles are written from.
            resources: The run's cache, counters and model memory.
            population: The feedback that the population's profile is written from. Defaults to `history`.
            replace_saved_history: As in `build_rewards`.

        Returns:
            A scorer that always has a `checklist_reward`.

        Raises:
            InputError: If a reward cannot be loaded.
        """
        validate_reward_memory(args)
        reward, checklist_reward = build_rewards(args, history, resources, population, replace_saved_history)
        resources.memory.activate(reward, checklist_reward)  # Calibration may have loaded their weights.
        return cls(reward, checklist_reward, resources)

    def replace_reward(self, reward: RewardFunction) -> Scorer:
        """Return a scorer for `reward` that shares this one's checklists and resources."""
        return Scorer(reward, self.checklist_reward, self.resources)

    @measure_stage(Stage.CHECKLISTS)
    def build_tasks(self, queries: Iterable[Query | Row]) -> list[Task | None]:
        """Write a checklist for each query.

        Args:
            queries: Queries, or rows with a `prompt`. Without a `checklist_reward`, the rows' `checklist` and
                `profile` columns are used.

        Returns:
            A task for each query, or None where no checklist could be written.

        Raises:
            InputError: If a row is invalid.
        """
        rows = [_convert_to_row(query) for query in queries]
        parsed_tasks = parse_rows(rows, _parse_task)
        if self.checklist_reward is None:
            return list(parsed_tasks)

        self.activate()
        checklists = self.checklist_reward.prepare(rows)
        bases = self.checklist_reward.get_bases(rows)
        parsed_queries = [task.query for task in parsed_tasks]
        self.resources.provenance.record_checklists(parsed_queries, bases, self.checklist_reward.writer)
        self.counters.add(RunCounter.CHECKLISTS, len(rows))
        self.counters.add(RunCounter.CHECKLISTS_FAILED, checklists.count(None))
        self.counters.add(RunCounter.CHECKLISTS_FROM_POPULATION, bases.count("population"))
        self.counters.set(RunCounter.UNUSED_OVERRIDES, self.checklist_reward.unused_override_count)

        tasks: list[Task | None] = []
        for task, checklist in zip(parsed_tasks, checklists, strict=True):
            if not checklist:
                tasks.append(None)
                continue
            for field_name in checklist.cuts:
                self.counters.add(RunCounter.CHECKLISTS_TRUNCATED, detail=field_name)
            tasks.append(Task(task.query, checklist, task.columns))
        return tasks

    @measure_stage(Stage.SCORING)
    def explain(self, task_completions: Sequence[tuple[Task, str | Generation]]) -> list[Explanation]:
        """Score completions, and count the failed and the truncated judgments.

        Args:
            task_completions: Pairs of a task and a completion or its text. If every completion has
                `token_ids`, the reward gets them as `completion_ids`, as from TRL's trainers.

        Returns:
            The reward's explanation of each completion.

        Raises:
            JudgmentError: If the reward's `max_failure_rate` is exceeded.
        """
        self.activate()
        rows = _build_completion_rows(task_completions)
        # The checklist reward caches its judgments itself. A reward with no fingerprint is not cached,
        # because a change to it could not be detected.
        fingerprint = None
        if self.reward is not self.checklist_reward:
            fingerprint = getattr(self.reward, "fingerprint", None)
        if fingerprint:
            explanations = self._explain_with_cache(rows, fingerprint)
        else:
            explanations = []
            for batch in batched(rows, SCORING_BATCH_SIZE):
                explanations += self._call_reward(batch)
        self._count_judgments(explanations)
        return explanations

    def score(self, task_completions: Sequence[tuple[Task, str | Generation]]) -> list[float | None]:
        """Return only the rewards of `explain`, with None for a failed judgment."""
        return [explanation["reward"] for explanation in self.explain(task_completions)]

    @contextmanager
    def disable_score_cache(self) -> Iterator[None]:
        """Stop caching judgments, for completions that will not recur, such as those of online training."""
        assert self.checklist_reward
        with self.checklist_reward.disable_score_cache():
            yield

    def activate(self) -> None:
        """Make the rewards the active models, which releases those of the previous stage."""
        self.resources.memory.activate(self.reward, self.checklist_reward)

    def _count_judgments(self, explanations: Sequence[Explanation]) -> None:
        self.counters.add(RunCounter.COMPLETIONS_SCORED, len(explanations))
        if self.checklist_reward is not None:
            for counter_id in JudgeCounter:
                if total := self.checklist_reward.counters.get_total(counter_id):
                    self.counters.set(counter_id, total)
        for explanation in explanations:
            if explanation["failure"]:
                self.counters.add(RunCounter.JUDGMENTS_FAILED, detail=explanation["failure"])
            for field_name in explanation["cuts"]:
                self.counters.add(RunCounter.JUDGMENTS_TRUNCATED, detail=field_name)

    def _explain_with_cache(self, rows: Sequence[Row], fingerprint: str) -> list[Explanation]:
        """Failed judgments are returned but not cached, so that the next run retries them."""
        failures_by_row_hash: dict[str, Explanation] = {}

        def compute_batch(batch: list[Row]) -> list[Explanation | None]:
            cache_values: list[Explanation | None] = []
            for row, explanation in zip(batch, self._call_reward(batch), strict=True):
                if explanation["failure"]:
                    failures_by_row_hash[compute_hash(_convert_to_json(row))] = explanation
                    cache_values.append(None)
                else:
                    cache_values.append(explanation)
            return cache_values

        explanations = self.cache.get_or_compute(
            "rewards", rows, lambda row: (fingerprint, _convert_to_json(row)), compute_batch, CACHE_SHARD_SIZE
        )
        return [
            explanation or failures_by_row_hash[compute_hash(_convert_to_json(row))]
            for row, explanation in zip(rows, explanations, strict=True)
        ]

    def _call_reward(self, rows: Sequence[Row]) -> list[Explanation]:
        """Call the reward as a TRL trainer does: with one list for each column."""
        column_names: set[str] = set()
        for row in rows:
            column_names.update(row)
        columns: dict[str, list[Any]] = {}
        for name in column_names:
            columns[name] = [row.get(name) for row in rows]
        prompts = columns.pop("prompt")
        completions = [[{"role": "assistant", "content": text}] for text in columns.pop("completion")]
        return call_reward_function(self.reward, prompts, completions, True, **columns)


def _build_completion_rows(task_completions: Sequence[tuple[Task, str | Generation]]) -> list[Row]:
    generations = [Generation(item, True) if isinstance(item, str) else item for _, item in task_completions]
    has_token_ids = all(generation.token_ids is not None for generation in generations)
    rows: list[Row] = []
    for (task, _), generation in zip(task_completions, generations, strict=True):
        row = {**task.to_row(), "completion": generation.text}
        if has_token_ids:
            row["completion_ids"] = generation.token_ids
        rows.append(row)
    return rows


def _convert_to_json(row: Row) -> object:
    """Return a row that can be hashed. A value that JSON lacks, such as a datetime, becomes its `repr`."""
    return json.loads(json.dumps(row, default=repr))


def _convert_to_row(query: Query | Row) -> Row:
    if isinstance(query, Query):
        # A subclass such as `Preference` has further fields, which must not become columns.
        return {**query.columns, **Query(query.user_id, query.prompt).to_dict()}
    return query


def _parse_task(row: Row) -> Task:
    query = Query(
        fields.parse_user_id(row.get("user_id")),
        fields.parse_row_prompt(row),
    )
    checklist = Checklist(parse_criteria(row.get("checklist") or []), row.get("profile") or "")
    extra_columns = {name: value for name, value in row.items() if name not in TASK_COLUMNS}
    return Task(query, checklist, extra_columns)
