"""An NLI judge for small machines: the score is the probability that the response entails the criterion."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel

from reward.checklist.judges.protocol import JudgeCapabilities, JudgeInput, Verdict
from reward.errors import InputError
from reward.hashing import compute_hash
from reward.models.batching import batch_by_token_count
from reward.models.checkpoints import Checkpoint, LazyWeights
from reward.models.deberta import PackedDeberta, is_deberta_v3
from reward.models.device import DTypeLike
from reward.models.int8 import INT8, quantize_linear_layers, report_unused_int8, should_use_int8
from reward.models.template import create_token_escaper
from reward.models.truncation import truncate_fields

# Tokens reserved for any criterion. Most criteria are shorter, so they share one truncated response.
MIN_CRITERION_TOKENS = 48
CPU_BATCH_TOKENS = 1024
ACCELERATOR_BATCH_TOKENS = 32_768
# The premise and hypothesis on which int8 layers are calibrated. Editing them changes the scores slightly.
CALIBRATION_PAIR = (
    "Sure! Here are 3 steps to get started:\n1. Boil the water (about 100 C), then add the rice.\n"
    "2. Wait 15 minutes. I'm sorry, but I can't say more; however, many people believe that governments "
    "should fund research. What do you think?",
    "The response is short and friendly.",
)


@dataclass(frozen=True)
class _Premise:
    text: str
    is_truncated: bool


def get_nli_label_ids(config: PreTrainedConfig) -> tuple[int, int] | None:
    """Find the classes of an NLI model.

    Args:
        config: A model's configuration.

    Returns:
        The IDs of `entailment` and of `contradiction` (or `not_entailment`), or None if either is missing.
    """
    ids_by_label = {label.lower(): int(label_id) for label_id, label in config.id2label.items()}
    entailment_id = ids_by_label.get("entailment")
    contradiction_id = ids_by_label.get("contradiction", ids_by_label.get("not_entailment"))
    if entailment_id is None or contradiction_id is None:
        return None
    return entailment_id, contradiction_id


class EntailmentJudge(LazyWeights):
    """Scores with an NLI classifier, with the response as premise and the criterion as hypothesis.

    It reads neither the query nor the profile, so it suits criteria of form and tone, not of relevance or
    correctness.

    Args:
        name: The Hub ID or directory of an NLI model.
        dtype: The dtype of the weights. The default depends on the device. "int8" makes DeBERTa v3 about 1.45
            times as fast as float32 on an x86 CPU, and changes its scores slightly.
        device: The device. Defaults to an accelerator if there is one.

    Raises:
        InputError: If the model has no NLI classes.
    """

    capabilities = JudgeCapabilities(response_only=True)

    def __init__(self, name: str | Path, dtype: DTypeLike = None, device: str | None = None) -> None:
        self.checkpoint = Checkpoint(name, None if dtype == INT8 else dtype, device)
        config = self.checkpoint.config
        self.tokenizer = self.checkpoint.tokenizer
        label_ids = get_nli_label_ids(config)
        if label_ids is None:
            raise InputError(
                f"The judge {name} is not an entailment model: it needs the classes `entailment` and "
                '`contradiction` (or `not_entailment`). Use an NLI model, or judge_kind="auto".'
            )
        self._label_ids = list(label_ids)
        self._escape_text = create_token_escaper(self.tokenizer)
        self._max_tokens = min(self.tokenizer.model_max_length, config.max_position_embeddings)
        is_cpu = self.checkpoint.device.type == "cpu"
        self._max_batch_tokens = CPU_BATCH_TOKENS if is_cpu else ACCELERATOR_BATCH_TOKENS
        self._is_packed = is_cpu and is_deberta_v3(config) and self.checkpoint.base is None
        self.uses_int8 = self._is_packed and should_use_int8(
            dtype, self.checkpoint.device, config.hidden_size
        )
        if self.uses_int8:
            self.checkpoint = Checkpoint(name, torch.float32, device)
        elif dtype == INT8:
            report_unused_int8(self.checkpoint.name, self.checkpoint.dtype)
        self.fingerprint = compute_hash("entailment", self.checkpoint.fingerprint)
        if self.uses_int8:
            self.fingerprint = compute_hash(self.fingerprint, INT8, CALIBRATION_PAIR)

    @cached_property
    def model(self) -> PreTrainedModel | PackedDeberta:
        """The classifier, loaded on first use."""
        model = self.checkpoint.load(AutoModelForSequenceClassification)
        if not self._is_packed:
            return model
        packed_model = PackedDeberta(model)
        if self.uses_int8:
            input_ids = self.tokenizer.encode(*CALIBRATION_PAIR, truncation=True, max_length=self._max_tokens)
            quantize_linear_layers(packed_model.layers, partial(packed_model, [input_ids]))
        return packed_model

    def judge(self, inputs: Sequence[JudgeInput]) -> list[Verdict]:
        """Return one verdict per input. Each distinct (response, criterion) pair is scored once."""
        premises_by_pair = self._build_premises(inputs)
        premises = [premise.text for premise in premises_by_pair.values()]
        hypotheses = [self._escape_text(criterion) for _, criterion in premises_by_pair]
        probabilities = self._predict_entailment(premises, hypotheses)
        scores_by_pair = dict(zip(premises_by_pair, probabilities, strict=True))

        verdicts = []
        for judge_input in inputs:
            pairs = [(judge_input.response, criterion) for criterion in judge_input.criteria]
            scores = tuple(scores_by_pair[pair] for pair in pairs)
            is_truncated = any(premises_by_pair[pair].is_truncated for pair in pairs)
            verdicts.append(Verdict(scores, cuts=("response",) if is_truncated else ()))
        return verdicts

    def tokenize_input(self, judge_input: JudgeInput) -> tuple[list[dict[str, list[int]]], tuple[str, ...]]:
        """Return the model's features for each criterion, and the names of the truncated fields."""
        premises_by_pair = self._build_premises([judge_input])
        features = []
        for criterion in judge_input.criteria:
            premise = premises_by_pair[judge_input.response, criterion]
            features.append(dict(self.tokenizer(premise.text, self._escape_text(criterion))))
        is_truncated = any(premise.is_truncated for premise in premises_by_pair.values())
        return features, ("response",) if is_truncated else ()

    def _build_premises(self, inputs: Sequence[JudgeInput]) -> dict[tuple[str, str], _Premise]:
        """Return the truncated response for each distinct (response, criterion) pair, in input order."""
        # Memoized for this call only, because responses and criteria both repeat across pairs.
        compute_max_premise_tokens = cache(self._compute_max_premise_tokens)
        build_premise = cache(self._build_premise)
        premises_by_pair = {}
        for judge_input in inputs:
            for criterion in judge_input.criteria:
                premise = build_premise(judge_input.response, compute_max_premise_tokens(criterion))
                premises_by_pair[judge_input.response, criterion] = premise
        return premises_by_pair

    def _compute_max_premise_tokens(self, criterion: str) -> int:
        special_token_count = self.tokenizer.num_special_tokens_to_add(pair=True)
        criterion_token_count = self._count_tokens(self._escape_text(criterion))
        return self._max_tokens - special_token_count - max(MIN_CRITERION_TOKENS, criterion_token_count)

    def _build_premise(self, response: str, max_tokens: int) -> _Premise:
        def count_tokens(fields: dict[str, str]) -> int:
            return self._count_tokens(fields["response"])

        fields = {"response": self._escape_text(response)}
        fields, truncated_fields = truncate_fields(fields, {}, count_tokens, max_tokens)
        return _Premise(fields["response"], is_truncated=bool(truncated_fields))

    def _count_tokens(self, text: str) -> int:
        return len(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _predict_entailment(self, premises: list[str], hypotheses: list[str]) -> list[float]:
        if not premises:
            return []
        encoding = self.tokenizer(premises, hypotheses)
        token_counts = [len(input_ids) for input_ids in encoding["input_ids"]]
        model = self.model
        probabilities = torch.empty(len(premises))
        for indices in batch_by_token_count(token_counts, self._max_batch_tokens):
            features = {}
            for name, column in encoding.items():
                features[name] = [column[index] for index in indices]
            with torch.inference_mode():
                if isinstance(model, PackedDeberta):
                    logits = model(features["input_ids"])
                else:
                    batch = self.tokenizer.pad(features, return_tensors="pt")
                    logits = model(**batch.to(model.device)).logits
            probabilities[indices] = logits[:, self._label_ids].float().softmax(-1)[:, 0].cpu()
        return probabilities.tolist()
