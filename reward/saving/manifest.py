"""The content of `reward.json`. Every field name is a stored key: renaming one changes the format."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from reward.checklist.judge_kind import JudgeKind

FORMAT_VERSION = 1

# A file or directory of the saved reward. The pattern keeps it inside the reward's directory.
type StoredPath = Annotated[str, Field(pattern=r"^(personal|parts)/\w[\w.-]*$")]


class StoredModel(BaseModel):
    """A part of the manifest. An unknown key is an error, because it may change the rewards."""

    model_config = ConfigDict(extra="forbid")


class ExternalObject(StoredModel):
    """A Python object that cannot be stored.

    Attributes:
        key: The key under which `load_reward` takes it in `objects`.
        type_name: The name of its type.
        reference: `module:name` or `file.py:name`, if it can be imported.
    """

    kind: Literal["object"] = "object"
    key: str
    type_name: str
    reference: str | None = None


class RewardComponent(StoredModel):
    """The arguments that every `TrlReward` has."""

    name: str
    max_failure_rate: float

    def list_dependencies(self) -> list[int | None]:
        """Return the indices of the components that this one is built from."""
        return []


class PersonalComponent(RewardComponent):
    """A reward with users' feedback and a quality floor.

    Attributes:
        feedback: The table of the users' feedback.
        quality_floor: Whether it has a quality floor.
        quality_floor_owner: The component whose floor it shares.
    """

    feedback: StoredPath | None
    quality_floor: bool
    quality_floor_owner: NonNegativeInt | None

    def list_dependencies(self) -> list[int | None]:
        """Return the owner of the quality floor."""
        return [self.quality_floor_owner]


class ChecklistOptions(StoredModel):
    """The arguments of `ChecklistReward` that are stored as they are."""

    weights: list[float]
    team_criteria: list[dict[str, Any]]
    max_criteria: int
    max_history: int
    history_folds: int
    population_size: int
    open_criteria: bool
    num_checklists: int


class ChecklistModels(StoredModel):
    """The judge and the writer of a `ChecklistReward`. `catalog` replaces `writer` if it is set."""

    judge: str | ExternalObject
    judge_kind: JudgeKind
    writer: str | ExternalObject | None
    catalog: StoredPath | None
    dtype: str | None


class ChecklistComponent(PersonalComponent):
    """A `ChecklistReward`.

    Attributes:
        population: The table of its `population` argument or, without one, of the sample of its feedback.
        has_own_population: Whether it had a `population` argument.
        overrides: The table of the overrides.
    """

    kind: Literal["checklist"] = "checklist"
    models: ChecklistModels
    options: ChecklistOptions
    population: StoredPath | None
    has_own_population: bool
    overrides: StoredPath | None


class FusionComponent(PersonalComponent):
    """A `FusionReward`.

    Attributes:
        heads: The directory of `fusion.json` and `fusion.safetensors`.
        experts: The Hub name or absolute path of each expert.
        expert_dtypes: The dtype of each expert, or None for the device's default.
        shares_judge: Whether the only expert is the language model of the checklist's judge.
        checklist: The component that the personal heads read.
    """

    kind: Literal["fusion"] = "fusion"
    heads: StoredPath
    experts: list[str]
    expert_dtypes: list[str | None]
    shares_judge: bool
    checklist: NonNegativeInt | None

    def list_dependencies(self) -> list[int | None]:
        """Return the checklist and the owner of the quality floor."""
        return [self.checklist, self.quality_floor_owner]


class MixedComponent(RewardComponent):
    """A `MixedReward`, whose `rewards` are indices of components."""

    kind: Literal["mixed"] = "mixed"
    rewards: list[NonNegativeInt]
    weights: list[float]
    scales: list[float]

    def list_dependencies(self) -> list[int | None]:
        """Return the mixed rewards."""
        return [*self.rewards]


class TeamComponent(RewardComponent):
    """A `TeamCriteriaReward`, whose `reward` and `checklist` are indices of components."""

    kind: Literal["team"] = "team"
    reward: NonNegativeInt
    checklist: NonNegativeInt

    def list_dependencies(self) -> list[int | None]:
        """Return the wrapped reward and the checklist."""
        return [self.reward, self.checklist]


class RemoteComponent(RewardComponent):
    """A `RemoteReward`. Its token is never stored."""

    kind: Literal["remote"] = "remote"
    url: str
    columns: list[str] | None
    deadline: float


type Component = Annotated[
    ChecklistComponent | FusionComponent | MixedComponent | TeamComponent | RemoteComponent | ExternalObject,
    Field(discriminator="kind"),
]


class Manifest(StoredModel):
    """A saved reward.

    Attributes:
        format: The version of the stored format.
        has_personal_data: Whether it was saved with feedback or overrides.
        reward: The index of the reward in `components`.
        checklist_reward: The index of the `ChecklistReward` that writes the profiles, if there is one.
        components: The rewards. Each comes after those that it is built from.
        row_counts: The number of rows in each table, which detects truncation.
    """

    format: int = FORMAT_VERSION
    has_personal_data: bool
    reward: NonNegativeInt
    checklist_reward: NonNegativeInt | None
    components: list[Component]
    row_counts: dict[str, NonNegativeInt]

    @model_validator(mode="after")
    def _check_indices(self) -> Manifest:
        dependencies_by_limit = {len(self.components): [self.reward, self.checklist_reward]}
        for index, component in enumerate(self.components):
            if isinstance(component, RewardComponent):
                dependencies_by_limit[index] = component.list_dependencies()
        for limit, dependencies in dependencies_by_limit.items():
            for dependency in dependencies:
                if dependency is not None and dependency >= limit:
                    raise ValueError(f"the component index {dependency} must be less than {limit}")
        return self
