"""What a `ChecklistReward` keeps of its arguments in order to be saved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from reward.checklist.model_sources import ModelSources
from reward.data import Feedback
from reward.data.history import sample_population
from reward.saving.layout import FEEDBACK_TABLE, OVERRIDES_TABLE, POPULATION_TABLE
from reward.saving.manifest import ChecklistComponent, ChecklistOptions
from reward.saving.saver import RewardSaver

if TYPE_CHECKING:
    from reward.checklist.reward import ChecklistReward


@dataclass(frozen=True)
class SavedArguments:
    """The arguments of a `ChecklistReward` that its attributes do not give back.

    Attributes:
        models: The judge and the writer.
        options: The fields of `ChecklistOptions`, except the weights and the team criteria.
        history_length: The number of records in `history`. Later ones came from `add_votes`.
        population: The records in `population`, if it was passed.
    """

    models: ModelSources
    options: Mapping[str, Any]
    history_length: int
    population: Sequence[Feedback] | None = field(repr=False)

    def build_component(self, reward: ChecklistReward, saver: RewardSaver) -> ChecklistComponent:
        """Write the tables of `reward`, which has these arguments, and return its entry in `reward.json`."""
        options = ChecklistOptions(
            weights=list(reward.weights.values()),
            team_criteria=[dict(criterion.to_dict()) for criterion in reward.team_criteria],
            **self.options,
        )
        feedback = reward.history.feedback
        population = self.population
        if population is None:
            population = sample_population(feedback[: self.history_length], options.population_size)
        override_rows = [override.to_row(user_id) for user_id, override in reward.overrides.items()]
        return ChecklistComponent(
            name=reward.__name__,
            max_failure_rate=reward.max_failure_rate,
            models=self.models.to_stored(reward.judge, reward.writer, saver),
            options=options,
            feedback=saver.add_feedback(FEEDBACK_TABLE, feedback, self.history_length),
            population=saver.add_feedback(POPULATION_TABLE, population, len(population)),
            has_own_population=self.population is not None,
            overrides=saver.add_table(OVERRIDES_TABLE, override_rows),
            quality_floor=reward.quality_floor is not None,
            quality_floor_owner=saver.find_floor_owner(reward.quality_floor),
        )
