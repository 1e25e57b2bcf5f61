"""A language model as the student. It reads the prompt of `LabelJudge`, and learns to answer Yes or No."""

from collections.abc import Mapping, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl.trainer.utils import add_fused_lm_head, create_model_from_path, pad

from alignment.distillation.loss import compute_distillation_loss
from alignment.distillation.trainer import SCORES_COLUMN, TrainingRow
from alignment.training.rows import IGNORE_INDEX
from reward.checklist.judges import JudgeInput, LabelJudge
from reward.checklist.judges.label import ANSWER_LABELS
from reward.models.transformers_model import TransformersModel
from reward.storage.cache import ResultCache


class LabelStudent:
    """The training of a causal language model.

    A row is one response with all of its criteria. A batch has a sequence for each criterion and each answer,
    and prefix sharing computes the profile, the query and the response once for all of them.

    Args:
        name: The Hub name or directory of an instruction-tuned model.

    Attributes:
        initial_model: The model before training.
        layer_indices: None, because a language model is not pruned.
    """

    def __init__(self, name: str | Path) -> None:
        self.initial_model = TransformersModel(name, torch.float32)
        self.layer_indices: list[int] | None = None
        self._judge = LabelJudge(self.initial_model)
        self._template = self.initial_model.template
        self._answer_ids = [self._template.encode_answer(label)[0] for label in ANSWER_LABELS]

    def build_rows(
        self, judge_input: JudgeInput, scores: Sequence[float]
    ) -> tuple[list[TrainingRow], tuple[str, ...]]:
        """Return one row, whose `input_ids` are the prompts' shared prefix, and the truncated fields."""
        chats, truncated_fields = self._judge.build_chats(judge_input)
        prompts = self._template.encode_prompts(chats, skip_reasoning=True)
        prefix_length = len(commonprefix([prompt[:-1] for prompt in prompts]))  # noqa: RUF071
        row: TrainingRow = {
            "input_ids": prompts[0][:prefix_length],
            "suffix_ids": [prompt[prefix_length:] for prompt in prompts],
            SCORES_COLUMN: list(scores),
        }
        return [row], truncated_fields

    def prepare(self, rows: Sequence[TrainingRow], cache: ResultCache) -> None:
        """A language model needs no preparation."""

    def load_model(self, **model_init_kwargs: Any) -> PreTrainedModel:
        """Load the model to train, with TRL's head, which computes only the labels' log-probabilities."""
        checkpoint = self.initial_model.checkpoint
        model = create_model_from_path(checkpoint.name, checkpoint.generative_class, **model_init_kwargs)
        add_fused_lm_head(model)
        return model

    def collate_rows(self, rows: Sequence[TrainingRow]) -> dict[str, Tensor]:
        """Return a batch in which each criterion has a sequence that ends with Yes, then one with No."""
        sequences = []
        labels = []
        scores = []
        for row in rows:
            scores += row[SCORES_COLUMN]
            for suffix_ids in row["suffix_ids"]:
                prompt_ids = row["input_ids"] + suffix_ids
                for answer_id in self._answer_ids:
                    sequences.append(torch.tensor([*prompt_ids, answer_id]))
                    labels.append(torch.tensor([IGNORE_INDEX] * len(prompt_ids) + [answer_id]))
        return {
            "input_ids": pad(sequences),
            "attention_mask": pad([torch.ones_like(sequence) for sequence in sequences]),
            "labels": pad(labels, IGNORE_INDEX),
            SCORES_COLUMN: torch.tensor(scores, dtype=torch.float32),
        }

    def compute_loss(self, model: nn.Module, batch: Mapping[str, Tensor], temperature: float) -> Tensor:
        """Return the mean distillation loss, plus the negative log-probability of answering Yes or No."""
        inputs = {name: batch[name] for name in batch if name != SCORES_COLUMN}
        token_logprobs = model(**inputs, fused_lm_head=True).log_probs  # 0 except at a sequence's one label
        logprobs_N2 = token_logprobs.float().sum(1).view(-1, len(ANSWER_LABELS))
        log_odds_N = logprobs_N2[:, 0] - logprobs_N2[:, 1]
        distillation_loss = compute_distillation_loss(log_odds_N, batch[SCORES_COLUMN], temperature)
        return distillation_loss - logprobs_N2.logsumexp(1).mean()
