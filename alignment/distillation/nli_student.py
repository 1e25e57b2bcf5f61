"""An NLI model as the student. It reads the response and one criterion, as `EntailmentJudge` does."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from alignment.distillation.loss import compute_distillation_loss, soften_scores
from alignment.distillation.pruning import keep_layers, select_layers
from alignment.distillation.trainer import SCORES_COLUMN, TrainingRow
from reward.checklist.judges import EntailmentJudge, JudgeInput
from reward.checklist.judges.entailment import get_nli_label_ids
from reward.hashing import compute_hash
from reward.models.batching import batch_by_token_count, get_max_batch_tokens
from reward.storage.cache import ResultCache

PRUNING_ROW_COUNT = 128
# Pruning runs the model about 50 times, so long texts give a smaller sample.
PRUNING_MAX_TOKENS = 8192
PRUNING_TEMPERATURE = 3.0


class NliStudent:
    """The training of an NLI classifier.

    Args:
        name: The Hub name or directory of an NLI model.
        max_layers: The maximum number of layers that the student keeps. 0 keeps all.

    Attributes:
        initial_model: The model before training.
        layer_indices: The layers that `prepare` has selected, or None for all.
    """

    def __init__(self, name: str | Path, max_layers: int) -> None:
        self.initial_model = EntailmentJudge(name, torch.float32)
        self.layer_indices: list[int] | None = None
        self._checkpoint = self.initial_model.checkpoint
        self._max_layers = max_layers
        label_ids = get_nli_label_ids(self._checkpoint.config)
        assert label_ids is not None
        self._entailment_id, self._contradiction_id = label_ids

    def build_rows(
        self, judge_input: JudgeInput, scores: Sequence[float]
    ) -> tuple[list[TrainingRow], tuple[str, ...]]:
        """Return one row per criterion, and the names of the truncated fields."""
        features, truncated_fields = self.initial_model.tokenize_input(judge_input)
        rows: list[TrainingRow] = []
        for criterion_features, score in zip(features, scores, strict=True):
            rows.append({**criterion_features, SCORES_COLUMN: [score]})
        return rows, truncated_fields

    def prepare(self, rows: Sequence[TrainingRow], cache: ResultCache) -> None:
        """Select the layers to keep, on a sample of the training rows."""
        if not 0 < self._max_layers < self._checkpoint.config.num_hidden_layers:
            return
        sample = _sample_rows(rows)
        key = (self._checkpoint.fingerprint, self._max_layers, sample)
        [self.layer_indices] = cache.get_or_compute(
            "layers", [key], lambda item: item, lambda _: [self._select_layers(sample)], shard_size=1
        )

    def load_model(self, **model_init_kwargs: Any) -> PreTrainedModel:
        """Load the model to train, with the selected layers."""
        model = AutoModelForSequenceClassification.from_pretrained(self._checkpoint.name, **model_init_kwargs)
        if self.layer_indices is not None:
            keep_layers(model, self.layer_indices)
        # The embeddings are most of the weights, and unseen criteria have words that training never updates.
        model.get_input_embeddings().requires_grad_(False)
        return model

    def collate_rows(self, rows: Sequence[TrainingRow]) -> dict[str, Tensor]:
        """Pad rows into a batch."""
        features = [{name: row[name] for name in row if name != SCORES_COLUMN} for row in rows]
        batch = dict(self._checkpoint.tokenizer.pad(features, return_tensors="pt"))
        batch[SCORES_COLUMN] = torch.tensor([row[SCORES_COLUMN][0] for row in rows], dtype=torch.float32)
        return batch

    def compute_loss(self, model: nn.Module, batch: Mapping[str, Tensor], temperature: float) -> Tensor:
        """Return the mean distillation loss of a batch."""
        return compute_distillation_loss(
            self._compute_log_odds(model, batch), batch[SCORES_COLUMN], temperature
        )

    def _compute_log_odds(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
        logits = model(**{name: batch[name] for name in batch if name != SCORES_COLUMN}).logits.float()
        return logits[:, self._entailment_id] - logits[:, self._contradiction_id]

    def _select_layers(self, rows: Sequence[TrainingRow]) -> list[int]:
        model = self._checkpoint.load(AutoModelForSequenceClassification)
        batches = []
        token_counts = [len(row["input_ids"]) for row in rows]
        for indices in batch_by_token_count(token_counts, get_max_batch_tokens(model.device.type) // 2):
            batch = self.collate_rows([rows[index] for index in indices])
            batches.append({name: tensor.to(model.device) for name, tensor in batch.items()})
        scores = torch.cat([batch[SCORES_COLUMN] for batch in batches]).cpu()
        targets = soften_scores(scores, PRUNING_TEMPERATURE)

        # A removal shifts and scales the log-odds. Training repairs that, so the measure ignores it.
        @torch.no_grad()
        def measure_correlation() -> float:
            log_odds = torch.cat([self._compute_log_odds(model, batch) for batch in batches]).cpu()
            return torch.corrcoef(torch.stack([log_odds, targets]))[0, 1].nan_to_num().item()

        return select_layers(model, self._max_layers, measure_correlation)


def _sample_rows(rows: Sequence[TrainingRow]) -> list[TrainingRow]:
    """Select rows by a hash of their tokens, up to `PRUNING_ROW_COUNT` and about `PRUNING_MAX_TOKENS`."""
    sample = []
    token_count = 0
    for row in sorted(rows, key=lambda row: compute_hash(row["input_ids"]))[:PRUNING_ROW_COUNT]:
        sample.append(row)
        token_count += len(row["input_ids"])
        if token_count >= PRUNING_MAX_TOKENS:
            break
    return sample
