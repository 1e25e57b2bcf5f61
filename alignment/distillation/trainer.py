"""transformers' `Trainer`, with the distillation loss of a `Student`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from datasets import Dataset
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainingArguments
from trl.trainer.utils import disable_dropout_in_model

from alignment.training.trainer_factory import InitialModel
from reward.checklist.judges import JudgeInput
from reward.storage.cache import ResultCache

# Lists of token IDs, whose names depend on the student, and the teacher's scores in `SCORES_COLUMN`.
type TrainingRow = dict[str, list[Any]]

SCORES_COLUMN = "teacher_scores"


class Student(Protocol):
    """What differs between the kinds of student.

    Attributes:
        layer_indices: The layers of the initial model that the student keeps, or None for all.
    """

    layer_indices: list[int] | None

    @property
    def initial_model(self) -> InitialModel:
        """The model before training."""

    def build_rows(
        self, judge_input: JudgeInput, scores: Sequence[float]
    ) -> tuple[list[TrainingRow], tuple[str, ...]]:
        """Return the training rows of one response, and the names of its truncated fields."""

    def prepare(self, rows: Sequence[TrainingRow], cache: ResultCache) -> None:
        """Set `layer_indices`, given every training row."""

    def load_model(self, **model_init_kwargs: Any) -> PreTrainedModel:
        """Load the model to train."""

    def collate_rows(self, rows: Sequence[TrainingRow]) -> dict[str, Tensor]:
        """Return rows as a batch."""

    def compute_loss(self, model: nn.Module, batch: Mapping[str, Tensor], temperature: float) -> Tensor:
        """Return the mean loss of a batch."""


@dataclass
class DistillationConfig(TrainingArguments):
    """transformers' `TrainingArguments`, with the attribute of TRL's configs that `build_trainer` sets."""

    model_init_kwargs = None


class DistillationTrainer(Trainer):
    """Trains a student on the teacher's scores.

    Args:
        student: Loads the model, and defines its batches and loss.
        temperature: As in `compute_distillation_loss`.
        args: The trainer's options, with `model_init_kwargs`. `remove_unused_columns` is set to False.
        train_dataset: The rows of `student.build_rows`.
        processing_class: The tokenizer, which is saved with the model.
        **_: The model's name and adapter options from `build_trainer`. `student` loads the model instead.
    """

    def __init__(
        self,
        student: Student,
        temperature: float,
        args: DistillationConfig,
        train_dataset: Dataset,
        processing_class: PreTrainedTokenizerBase,
        **_: object,
    ) -> None:
        self._student = student
        self._temperature = temperature
        args.remove_unused_columns = False
        model = student.load_model(**(args.model_init_kwargs or {}))
        disable_dropout_in_model(model)  # The targets are exact, and the student is meant to match them.
        super().__init__(model, args, student.collate_rows, train_dataset, processing_class=processing_class)
        self.model_accepts_loss_kwargs = False  # `Trainer` then divides the loss by the accumulation steps.

    def compute_loss(
        self, model: nn.Module, inputs: Mapping[str, Tensor], *_: object, **__: object
    ) -> Tensor:
        """Return the student's loss on a batch."""
        return self._student.compute_loss(model, inputs, self._temperature)
