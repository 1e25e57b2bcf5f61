"""`FusionReward`: CSPF as a reward function for TRL's trainers."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reward.checklist.prompts import remove_profile
from reward.checklist.reward import ChecklistReward
from reward.contract import RewardCounter, Row, TrlReward, build_rows, parse_rows
from reward.data import fields, load_feedback
from reward.data.history import PreferenceWindow
from reward.data.sources import Source
from reward.explanation import Explanation
from reward.fusion.attribution import compute_shapley_shares, enumerate_coalitions
from reward.fusion.dataset import create_preference_history
from reward.fusion.expert import Expert, SharedExpert, resolve_expert_path
from reward.fusion.features import extract_feature_batch, flatten_pairs
from reward.fusion.loading import get_explicit_dtype, load_experts
from reward.fusion.model import FusionModel, UserFeatures
from reward.fusion.personal import USER_EMBEDDING_SIZE
from reward.fusion.rating_pairs import build_pairs
from reward.fusion.readouts import Readout
from reward.fusion.rows import (
    FusionQuery,
    build_explanation,
    build_quality_input,
    center_checklist_rewards,
    find_failure,
    get_rank,
)
from reward.hashing import compute_hash
from reward.models.device import DTypeLike
from reward.quality.assessment import apply_assessment, count_assessments
from reward.quality.floor import QualityFloor, load_quality_floor
from reward.saving.layout import FEEDBACK_TABLE
from reward.saving.manifest import FusionComponent
from reward.saving.saver import RewardSaver
from reward.storage.cache import ResultCache

USER_PLAYER = "user"  # the key of the user's share in an explanation
IMPERSONAL_BASES = ("population", "general")


class FusionReward(TrlReward):
    """Scores a completion from 0 to 1: the probability that it is preferred to an average training response.

    A personal fusion reads a row's `history`, or its `user_id`. With neither it returns the general reward.
    Use `from_pretrained` to load one.

    Args:
        fusion: The trained heads.
        experts: The frozen models, in the order of the fusion's metadata.
        history: Every user's votes, in which a personal fusion looks up a `user_id`.
        checklist: The checklist reward that the personal heads were trained with, if any.
        max_failure_rate: The fraction of recent rows that may fail before `JudgmentError` is raised.
        name: The reward's name in trainer logs.
        quality_floor: As in `ChecklistReward`.
    """

    columns = ("user_id", "history", "profile", "checklist", "tools")
    has_unit_range = True

    def __init__(
        self,
        fusion: FusionModel,
        experts: Sequence[Expert],
        history: Source | None = None,
        checklist: ChecklistReward | None = None,
        max_failure_rate: float = 0.2,
        name: str = "fusion",
        quality_floor: bool | QualityFloor = True,
    ) -> None:
        super().__init__(name, max_failure_rate)
        self.fusion = fusion
        self.experts = experts
        self.checklist = checklist
        self.readout = Readout.parse(fusion.metadata.readout)
        self.history = create_preference_history(() if history is None else load_feedback(history))
        self._initial_history_length = len(self.history.feedback)
        self._user_embedding_cache: dict[str, Tensor] = {}
        judge = None if checklist is None else checklist.judge
        self.quality_floor = load_quality_floor(quality_floor, self.history.feedback, judge=judge)

    @classmethod
    def from_pretrained(
        cls,
        path: str | Path,
        history: Source | None = None,
        *,
        devices: Sequence[str] | None = None,
        dtype: DTypeLike = None,
        locations: Mapping[str, str] | None = None,
        trust_remote_code: bool = False,
        cache: str | Path | ResultCache | None = None,
        **options: Any,
    ) -> FusionReward:
        """Load a trained fusion. The experts' weights load on first use.

        Args:
            path: The output directory of `train-fusion`, its `model/` directory, or a Hub name.
            history: Every user's votes, in which a personal fusion looks up a `user_id`.
            devices: One device per expert, in the order of `fusion.json`.
            dtype: The experts' dtype. The default depends on the device.
            locations: The new path of each expert that has moved, by its name in `fusion.json`.
            trust_remote_code: Whether an expert may run custom modeling code.
            cache: The cache of the checklist reward, if the fusion reads one.
            **options: `max_failure_rate`, `name` and `quality_floor`.

        Returns:
            The reward function.

        Raises:
            InputError: If `path` is not a valid fusion, `devices` has the wrong length, or an expert's
                revision differs from the one used in training.
        """
        fusion = FusionModel.load(path)
        dtypes = [dtype] * len(fusion.metadata.experts)
        experts = load_experts(fusion.metadata.experts, devices, dtypes, locations or {}, trust_remote_code)
        feedback = None if history is None else load_feedback(history)
        checklist = None
        if fusion.metadata.checklist:
            checklist_options = fusion.metadata.checklist | {
                "quality_floor": options.get("quality_floor", True)
            }
            checklist = ChecklistReward(**checklist_options, history=feedback, cache=cache)
            options["quality_floor"] = checklist.quality_floor or False
        reward = cls(fusion, experts, feedback, checklist, **options)
        if Path(path).is_dir():
            reward.source_directory = Path(path).resolve()
        return reward

    def prepare(self, rows: Iterable[Row]) -> None:
        """Validate a dataset, and precompute its user embeddings and checklists. Call it before training.

        Args:
            rows: Every row of the dataset, with `prompt` and optionally `user_id` or `history`.

        Raises:
            InputError: If a row is invalid, or no `user_id` matches a user in `history`.
        """
        rows = list(rows)
        with self._lock:
            queries = self._parse_queries(rows, is_full_dataset=True)
            for query in queries:
                self._compute_user_embeddings(query.history)
        if self.checklist is not None:
            self.checklist.prepare([rows[index] for index in _find_personal_rows(self.checklist, rows)])

    def add_votes(self, votes: Source) -> None:
        """Append new votes to their users' histories.

        Args:
            votes: Any source that `load_feedback` accepts.
        """
        feedback = load_feedback(votes)
        with self._lock:
            self.history.add(feedback)
        if self.checklist is not None:
            self.checklist.add_votes(feedback)

    @property
    def fingerprint(self) -> str:
        """A hash of everything that determines the rewards."""
        expert_fingerprints = [expert.fingerprint for expert in self.experts]
        history_key = self.history.key if self.fusion.metadata.personal else False
        checklist_fingerprint = None if self.checklist is None else self.checklist.fingerprint
        floor_fingerprint = None if self.quality_floor is None else self.quality_floor.fingerprint
        return compute_hash(
            self.fusion.fingerprint,
            expert_fingerprints,
            history_key,
            checklist_fingerprint,
            floor_fingerprint,
        )

    @property
    def checklist_reward(self) -> ChecklistReward | None:
        """The checklist reward that the personal heads read, if any."""
        return self.checklist

    def release(self) -> None:
        """Free the weights of the experts, the checklist and the floor until they are next needed."""
        for expert in self.experts:
            expert.release()
        if self.checklist is not None:
            self.checklist.release()
        if self.quality_floor is not None:
            self.quality_floor.release()

    def to_component(self, saver: RewardSaver) -> FusionComponent:
        """Write this reward's files with `saver`, and return its entry in `reward.json`."""
        checklist_index = None if self.checklist is None else saver.add_reward(self.checklist)
        heads = saver.reserve_part("fusion")
        self.fusion.save(saver.directory / heads)
        with self._lock:
            feedback = saver.add_feedback(FEEDBACK_TABLE, self.history.feedback, self._initial_history_length)
        return FusionComponent(
            name=self.__name__,
            max_failure_rate=self.max_failure_rate,
            heads=heads,
            experts=[resolve_expert_path(expert.name) for expert in self.experts],
            expert_dtypes=list(map(get_explicit_dtype, self.experts)),
            shares_judge=any(isinstance(expert, SharedExpert) for expert in self.experts),
            checklist=checklist_index,
            feedback=feedback,
            quality_floor=self.quality_floor is not None,
            quality_floor_owner=saver.find_floor_owner(self.quality_floor),
        )

    def _judge(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        include_details: bool,
        columns: dict[str, Any],
    ) -> list[Explanation]:
        rows = build_rows(prompts, completions, columns, self.columns)
        queries = self._parse_queries(rows, is_full_dataset=False)
        for query in queries:
            self.counters.add(RewardCounter.BASIS, detail=query.basis)

        checklists = self._explain_checklists(rows)
        explanations = self._explain_rows(rows, queries, checklists, include_details)
        if self.quality_floor is None:
            return explanations

        assessments = self.quality_floor.assess(
            list(map(build_quality_input, rows, queries, checklists, strict=True))
        )
        # A padded response gets no more than its content alone.
        content_rows = {}
        for index, assessment in enumerate(assessments):
            if assessment.content not in ("", rows[index]["answer"]):
                content_rows[index] = {**rows[index], "answer": assessment.content}
        if content_rows:
            content_explanations = self._explain_rows(
                list(content_rows.values()),
                [queries[index] for index in content_rows],
                self._explain_checklists(list(content_rows.values())),
                include_details,
            )
            for index, explanation in zip(content_rows, content_explanations, strict=True):
                explanations[index] = min(explanations[index], explanation, key=get_rank)
        explanations = list(map(apply_assessment, explanations, assessments, strict=True))
        count_assessments(explanations, self.counters)
        return explanations

    def _explain_rows(
        self,
        rows: Sequence[Row],
        queries: Sequence[FusionQuery],
        checklists: Sequence[Explanation | None],
        include_details: bool,
    ) -> list[Explanation]:
        inputs = [(query.prompt, row["answer"]) for query, row in zip(queries, rows, strict=True)]
        batch, truncated_fields = extract_feature_batch(self.experts, inputs, self.readout)
        user_embeddings = torch.stack([self._compute_user_embeddings(query.history) for query in queries])
        user_features = UserFeatures(user_embeddings, center_checklist_rewards(checklists))

        players = self._list_players()
        coalitions = enumerate_coalitions(len(players))
        if not include_details:
            coalitions = coalitions[-1:]  # The reward itself needs only the coalition of all players.
        rewards = self.fusion.compute_coalition_rewards(batch, coalitions, user_features)

        explanations = []
        for index, row in enumerate(rows):
            checklist = checklists[index]
            explanation = build_explanation(queries[index], truncated_fields[index], checklist)
            if row["answer"]:
                explanation["failure"] = find_failure(rewards[index], checklist)
                explanation["reward"] = None if explanation["failure"] else float(rewards[index, -1])
            if include_details and row["answer"] and not explanation["failure"]:
                shares = compute_shapley_shares(rewards[index][None])[0]
                explanation["baseline"] = float(rewards[index, 0])
                explanation["shares"] = dict(zip(players, shares.tolist(), strict=True))
                explanation["checklist"] = checklist
            explanations.append(explanation)
        return explanations

    def _list_players(self) -> list[str]:
        """Return the names that receive a Shapley share: the experts, then the user of a personal fusion."""
        players = [expert.name for expert in self.fusion.metadata.experts]
        if self.fusion.metadata.personal:
            players.append(USER_PLAYER)
        return players

    def _parse_queries(self, rows: Sequence[Row], is_full_dataset: bool) -> list[FusionQuery]:
        """Parse every row, and check that the user IDs match those in the history."""
        queries = parse_rows(rows, self._parse_query)
        if self.history.by_user:
            has_match = any(query.history or query.user_id in self.history.by_user for query in queries)
            ids_without_history = [query.user_id for query in queries if not query.history]
            self.history.validate_user_ids(ids_without_history, has_match, is_full_dataset)
        return queries

    def _parse_query(self, row: Row) -> FusionQuery:
        prompt = remove_profile(fields.parse_row_prompt(row))
        if not self.fusion.metadata.personal:
            return FusionQuery(prompt, None, self.history.get_user_history(None))
        user_id = fields.parse_user_id(row.get("user_id"))
        return FusionQuery(prompt, user_id, self.history.get_row_history(row.get("history"), user_id, prompt))

    def _compute_user_embeddings(self, history: PreferenceWindow) -> Tensor:
        """Return a user's cached `(seeds, embedding_size)` embeddings, which are zero without history."""
        pairs = build_pairs(history.feedback)
        if not pairs:
            return torch.zeros(len(self.fusion.heads), USER_EMBEDDING_SIZE)
        if history.key not in self._user_embedding_cache:
            # Each history is a separate batch, so that every rank computes the same bfloat16 values.
            batch, _ = extract_feature_batch(self.experts, flatten_pairs(pairs), self.readout, store=True)
            self._user_embedding_cache[history.key] = self.fusion.compute_user_embeddings(batch)
        return self._user_embedding_cache[history.key]

    def _explain_checklists(self, rows: Sequence[Row]) -> list[Explanation | None]:
        """Return the checklist reward's explanation of each personal row, and None for the others."""
        if self.checklist is None:
            return [None for _ in rows]
        indices = _find_personal_rows(self.checklist, rows)
        prompts = [rows[index]["prompt"] for index in indices]
        completions = [rows[index]["answer"] for index in indices]
        columns = {}
        for name in self.columns:
            columns[name] = [rows[index].get(name) for index in indices]
        explanations = self.checklist.without_constraints().explain(prompts, completions, **columns)
        explanation_by_index = dict(zip(indices, explanations, strict=True))
        return [explanation_by_index.get(index) for index in range(len(rows))]


def _find_personal_rows(checklist: ChecklistReward, rows: Sequence[Row]) -> list[int]:
    """Return the indices of the rows whose checklist comes from their own user."""
    return [index for index, basis in enumerate(checklist.get_bases(rows)) if basis not in IMPERSONAL_BASES]
