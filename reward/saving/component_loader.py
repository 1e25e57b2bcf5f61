"""Builds the components of a saved reward."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reward.checklist.judges.protocol import get_capabilities
from reward.checklist.reward import ChecklistReward
from reward.contract import RewardFunction
from reward.data import Feedback
from reward.errors import InputError
from reward.fusion.expert import Expert, SharedExpert
from reward.fusion.loading import load_experts
from reward.fusion.model import FusionModel
from reward.fusion.reward import FusionReward
from reward.mixed import MixedReward
from reward.models.transformers_model import TransformersModel
from reward.quality.floor import QualityFloor
from reward.saving import layout
from reward.saving.manifest import (
    ChecklistComponent,
    Component,
    ExternalObject,
    FusionComponent,
    MixedComponent,
    PersonalComponent,
    RemoteComponent,
    RewardComponent,
    TeamComponent,
)
from reward.saving.references import import_reward, is_imported
from reward.saving.stored_feedback import load_optional_feedback
from reward.serving.remote import RemoteReward
from reward.storage.atomic_io import DamagedFileError, read_jsonl
from reward.storage.cache import ResultCache
from reward.storage.forgotten_users import ForgottenUsers
from reward.team_reward import TeamCriteriaReward

REMEDY = "Restore it, or save the reward again."


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `load_reward`, which documents them, and two that only commands use.

    Attributes:
        new_users: Feedback to add, for the users whom the reward has no feedback of.
        cache_scores: As in `ChecklistReward`.
    """

    history: Sequence[Feedback] | None = None
    new_users: Sequence[Feedback] = ()
    cache: ResultCache = field(default_factory=ResultCache)
    cache_scores: bool = False
    max_failure_rate: float | None = None
    devices: Sequence[str] | None = None
    locations: Mapping[str, str] = field(default_factory=dict)
    objects: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False

    def select_new_feedback(self, stored_feedback: Sequence[Feedback], directory: Path) -> list[Feedback]:
        """Return `new_users` without the users of `stored_feedback`, and those deleted from `directory`."""
        if not self.new_users:
            return []
        forgotten_users = ForgottenUsers.load(directory, directory.resolve().parent)
        user_ids = {record.user_id for record in self.new_users} - {None}
        user_ids -= {record.user_id for record in stored_feedback}
        user_ids -= forgotten_users.select_members(user_ids)
        return [record for record in self.new_users if record.user_id in user_ids]


def import_trusted_reward(reference: str, directory: Path, options: LoadOptions) -> RewardFunction:
    """Import a function that the files in `directory` name, unless that would run code without consent."""
    if not options.trust_remote_code and not is_imported(reference):
        raise InputError(
            f"The reward in {directory} includes the function {reference}, and importing it runs its code. "
            "If you trust it, pass trust_remote_code=True (--trust_expert_code)."
        )
    return import_reward(reference)


class ComponentLoader:
    """Builds each component once, on first use, so that shared components stay shared.

    Args:
        directory: The directory of `reward.json`.
        options: What the caller overrides.

    Attributes:
        manifest: The content of `reward.json`.

    Raises:
        InputError: If `reward.json` is damaged or has another format version.
    """

    def __init__(self, directory: Path, options: LoadOptions) -> None:
        self.manifest = layout.read_manifest(directory)
        self._directory = directory
        self._options = options
        self._rewards: dict[int, Any] = {}
        self._feedback_by_table: dict[str | None, tuple[list[Feedback], list[Feedback]]] = {}

    def load_component(self, index: int) -> Any:
        """Return the reward function of the component at `index`."""
        if index not in self._rewards:
            component = self.manifest.components[index]
            reward = self._build_component(component)
            if isinstance(component, PersonalComponent):
                reward.history.add(
                    self._options.select_new_feedback(reward.history.feedback, self._directory)
                )
            self._rewards[index] = reward
        return self._rewards[index]

    def _build_component(self, component: Component) -> Any:
        match component:
            case ExternalObject():
                return self._load_object(component)
            case ChecklistComponent():
                return self._build_checklist(component)
            case FusionComponent():
                return self._build_fusion(component)
            case MixedComponent(rewards=indices, weights=weights, scales=scales):
                rewards = list(map(self.load_component, indices))
                return MixedReward(rewards, weights, scales, **self._get_common_kwargs(component))
            case TeamComponent(reward=reward_index, checklist=checklist_index):
                reward = self.load_component(reward_index)
                max_failure_rate = self._get_common_kwargs(component)["max_failure_rate"]
                return TeamCriteriaReward(reward, self.load_component(checklist_index), max_failure_rate)
            case RemoteComponent(url=url, columns=columns, deadline=deadline):
                url = self._options.locations.get(url, url)
                return RemoteReward(url, columns, deadline, **self._get_common_kwargs(component))

    def _build_checklist(self, component: ChecklistComponent) -> ChecklistReward:
        models = component.models
        writer = self._directory / models.catalog if models.catalog else self._load_model(models.writer)
        population: Sequence[Feedback] | None
        if component.has_own_population or self._options.history is not None:
            population, _ = self._read_feedback(component.population)
        else:
            _, population = self._read_feedback(component.feedback)
        overrides = {row["user_id"]: row["override"] for row in self._read_table(component.overrides)}
        history = self._get_history(component)
        return ChecklistReward(
            self._load_model(models.judge),
            writer,
            history,
            judge_kind=models.judge_kind,
            dtype=models.dtype,
            overrides=overrides,
            population=None if population is history else population,
            cache=self._options.cache,
            cache_scores=self._options.cache_scores,
            quality_floor=self._get_quality_floor(component),
            **component.options.model_dump(),
            **self._get_common_kwargs(component),
        )

    def _build_fusion(self, component: FusionComponent) -> FusionReward:
        fusion = FusionModel.load(self._directory / component.heads)
        checklist = None if component.checklist is None else self.load_component(component.checklist)
        locations = {}
        for metadata, name in zip(fusion.metadata.experts, component.experts, strict=True):
            locations[metadata.name] = self._options.locations.get(name, name)
        experts: list[Expert] = load_experts(
            fusion.metadata.experts,
            self._options.devices,
            component.expert_dtypes,
            locations,
            self._options.trust_remote_code,
        )
        if component.shares_judge and checklist is not None and self._options.devices is None:
            language_model = get_capabilities(checklist.judge).language_model
            if isinstance(language_model, TransformersModel):
                experts = [SharedExpert(language_model)]
        return FusionReward(
            fusion,
            experts,
            self._get_history(component) or None,
            checklist,
            quality_floor=self._get_quality_floor(component),
            **self._get_common_kwargs(component),
        )

    def _get_common_kwargs(self, component: RewardComponent) -> dict[str, Any]:
        override = self._options.max_failure_rate
        max_failure_rate = component.max_failure_rate if override is None else override
        return {"name": component.name, "max_failure_rate": max_failure_rate}

    def _get_history(self, component: PersonalComponent) -> Sequence[Feedback]:
        if self._options.history is not None:
            return self._options.history
        feedback, _ = self._read_feedback(component.feedback)
        return feedback

    def _get_quality_floor(self, component: PersonalComponent) -> bool | QualityFloor:
        if component.quality_floor_owner is None:
            return component.quality_floor
        return self.load_component(component.quality_floor_owner).quality_floor

    def _load_model(self, source: str | ExternalObject | None) -> Any:
        if isinstance(source, ExternalObject):
            return self._load_object(source)
        return self._options.locations.get(source or "", source)

    def _load_object(self, external_object: ExternalObject) -> Any:
        if external_object.key in self._options.objects:
            return self._options.objects[external_object.key]
        if external_object.reference is None:
            raise InputError(
                f"The reward in {self._directory} includes a {external_object.type_name}, which could not be "
                f"stored. Pass it to `load_reward` as objects={{{external_object.key!r}: ...}}."
            )
        return import_trusted_reward(external_object.reference, self._directory, self._options)

    def _read_feedback(self, table: str | None) -> tuple[list[Feedback], list[Feedback]]:
        """Return all records of a table, and those that `add_votes` did not add."""
        if table not in self._feedback_by_table:
            rows = self._read_table(table)
            initial_rows = []
            for row in rows:
                if not row.pop(layout.ADDED_KEY, False):
                    initial_rows.append(row)
            feedback = self._parse_feedback(rows, table)
            has_additions = len(initial_rows) < len(rows)
            initial_feedback = self._parse_feedback(initial_rows, table) if has_additions else feedback
            self._feedback_by_table[table] = (feedback, initial_feedback)
        return self._feedback_by_table[table]

    def _parse_feedback(self, rows: list[dict[str, Any]], table: str | None) -> list[Feedback]:
        try:
            return load_optional_feedback(rows)
        except InputError as error:
            raise DamagedFileError(self._directory / str(table), str(error).rstrip("."), REMEDY) from None

    def _read_table(self, table: str | None) -> list[dict[str, Any]]:
        if table is None:
            return []
        path = self._directory / table
        if not path.is_file():
            raise DamagedFileError(path, "it is missing", REMEDY)
        rows = read_jsonl(path)
        expected_count = self.manifest.row_counts.get(table, 0)
        if len(rows) < expected_count:
            raise DamagedFileError(path, f"it has {len(rows)} of its {expected_count} rows", REMEDY)
        if not all(isinstance(row, dict) and "user_id" in row for row in rows):
            raise DamagedFileError(path, "a row has no `user_id`", REMEDY)
        return rows
