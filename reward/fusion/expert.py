"""An expert: a frozen model whose hidden states, and score if it has one, are fused."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import AutoModel, AutoModelForSequenceClassification, PreTrainedModel

from reward.errors import InputError
from reward.fusion import armorm
from reward.fusion.pooling import (
    FINAL_LAYER,
    PooledStates,
    Spans,
    run_padded_forward,
    run_shared_prefix_forward,
)
from reward.fusion.readouts import ReadoutPart
from reward.fusion.tokenization import ExpertTokenizer, PromptCompletion, TokenizedInput
from reward.hashing import compute_hash
from reward.models.batching import get_max_batch_tokens
from reward.models.checkpoints import Checkpoint, LazyWeights
from reward.models.device import DTypeLike
from reward.models.prefix_sharing.attention import can_share_prefixes, enable_shared_attention
from reward.models.transformers_model import TransformersModel
from reward.storage.cache import ResultCache

MAX_TOKENS = 4096

# The final hidden states that are the arguments of `model.score`.
CLASSIFIER_SCORE_INPUTS = ((FINAL_LAYER, "last_non_padding"),)
ARMORM_SCORE_INPUTS = ((FINAL_LAYER, "last"), (FINAL_LAYER, "prompt_end"))


@dataclass(frozen=True)
class ExpertOutput:
    """An expert's features, with one row per input.

    Attributes:
        parts: The pooled hidden states, by layer and pooling.
        scores: The scores, or None if they were not requested or the expert has no score head.
        truncated_fields: The names of each input's truncated fields.
    """

    parts: dict[ReadoutPart, np.ndarray]
    scores: np.ndarray | None
    truncated_fields: list[tuple[str, ...]]


class Expert(LazyWeights):
    """A sequence classifier, ArmoRM, or a model without a score head. The weights load on first use.

    The score is the logit of a one-label head, or the second logit minus the first of a two-label head.
    A head with more labels gives no score.

    Args:
        name: A Hub name or a directory.
        dtype: The dtype of the weights. The default depends on the device.
        device: The device. The default is an accelerator if there is one.
        revision: A Hub commit.
        max_tokens: The maximum input length, if it is below the model's context length.
        trust_remote_code: Whether the checkpoint may run custom modeling code.
        cache: A cache whose stored features `extract_feature_batch` reuses.

    Attributes:
        layer_count: The number of transformer layers.
        width: The hidden size.
        has_score: Whether the expert has a usable score head.

    Raises:
        InputError: If the architecture requires custom code and `trust_remote_code` is false.
    """

    def __init__(
        self,
        name: str | Path,
        dtype: DTypeLike = None,
        device: str | None = None,
        revision: str | None = None,
        max_tokens: int = MAX_TOKENS,
        trust_remote_code: bool = False,
        cache: ResultCache | None = None,
    ) -> None:
        checkpoint = Checkpoint(name, dtype, device, revision, trust_remote_code)
        text_config = checkpoint.config.get_text_config()
        self.checkpoint = checkpoint
        self.name = checkpoint.name
        self.max_tokens = max_tokens
        self.cache = cache
        self.layer_count: int = text_config.num_hidden_layers
        self.width: int = text_config.hidden_size

        architecture = (checkpoint.config.architectures or ["AutoModel"])[0]
        self._is_armorm = architecture == armorm.ARCHITECTURE
        needs_remote_code = not self._is_armorm and not hasattr(transformers, architecture)
        if needs_remote_code and not trust_remote_code:
            raise InputError(
                f"Expert {name} needs its own code for the architecture {architecture}. If you trust it, "
                "pass trust_remote_code=True (--trust_expert_code)."
            )
        self._label_count = _count_labels(checkpoint, architecture, needs_remote_code)
        self.has_score = self._is_armorm or self._label_count in (1, 2)
        self._shares_prefixes = self._is_armorm or (
            not needs_remote_code and can_share_prefixes(checkpoint.config)
        )

        context_length = getattr(text_config, "max_position_embeddings", None) or max_tokens
        max_length = min(max_tokens, context_length, checkpoint.tokenizer.model_max_length)
        self.tokenizer = ExpertTokenizer(checkpoint.tokenizer, self.name, max_length)
        self.fingerprint = compute_hash(checkpoint.fingerprint, max_length)

    @cached_property
    def model(self) -> PreTrainedModel:
        """The model, which is loaded on first access."""
        if self._is_armorm:
            model = self.checkpoint.load(armorm.ArmoRM)
        elif self._label_count:
            model = self.checkpoint.load(
                AutoModelForSequenceClassification,
                num_labels=self._label_count,
                # An adapter's head replaces that of its base model, which may have more labels.
                ignore_mismatched_sizes=bool(self.checkpoint.adapter_output_sizes),
            )
        else:
            model = self.checkpoint.load(AutoModel, allowed_missing_prefixes=("pooler.",))
        if self._shares_prefixes:
            enable_shared_attention(model)
            if self.has_score:
                self._upcast_score_head(model)
        return model

    def extract_features(
        self, inputs: Sequence[PromptCompletion], parts: Sequence[ReadoutPart], compute_scores: bool = True
    ) -> ExpertOutput:
        """Compute every part and the scores in one forward pass.

        Args:
            inputs: Prompts with completions.
            parts: The layers and poolings to extract.
            compute_scores: Whether to run the score head. Otherwise the pass stops at the deepest part.

        Returns:
            The features, in float32.
        """
        sequences = self.tokenizer(inputs)
        model = self.model  # Load the weights outside inference mode.
        with torch.inference_mode():
            states, logits = self._run_forward(model, sequences, parts, compute_scores and self.has_score)
        scores = None
        if logits is not None:
            if self._label_count == 2 and logits.shape[-1] == 2:
                logits = logits.diff()
            scores = logits.reshape(len(inputs)).cpu().numpy()
        return ExpertOutput(
            parts={part: states[part].cpu().numpy() for part in parts},
            scores=scores,
            truncated_fields=[sequence.truncated_fields for sequence in sequences],
        )

    def _upcast_score_head(self, model: PreTrainedModel) -> None:
        """Convert the score head to float32: in bfloat16, different completions would tie."""
        for module in model.children():
            if module is not model.base_model:
                module.float()
        if self._is_armorm:
            model.reward_transform_matrix.data = model.reward_transform_matrix.float()

    def _run_forward(
        self,
        model: PreTrainedModel,
        sequences: Sequence[TokenizedInput],
        parts: Sequence[ReadoutPart],
        compute_logits: bool,
    ) -> tuple[PooledStates, Tensor | None]:
        max_batch_tokens = get_max_batch_tokens(self.checkpoint.device.type)
        spans = self._find_spans(sequences, parts)
        if not self._shares_prefixes:
            return run_padded_forward(model, sequences, spans, max_batch_tokens, compute_logits)
        if not compute_logits:
            return run_shared_prefix_forward(model, sequences, spans, max_batch_tokens), None
        score_inputs = ARMORM_SCORE_INPUTS if self._is_armorm else CLASSIFIER_SCORE_INPUTS
        spans |= self._find_spans(sequences, score_inputs)
        states = run_shared_prefix_forward(model, sequences, spans, max_batch_tokens)
        return states, model.score(*(states[part] for part in score_inputs))

    def _find_spans(self, sequences: Sequence[TokenizedInput], parts: Sequence[ReadoutPart]) -> Spans:
        spans: Spans = {}
        for layer, pooling in parts:
            spans[layer, pooling] = [self._find_span(sequence, pooling) for sequence in sequences]
        return spans

    def _find_span(self, sequence: TokenizedInput, pooling: str) -> range:
        """Return the token positions that `pooling` averages over."""
        if pooling == "mean":
            return sequence.completion_span
        if pooling == "all":
            return range(len(sequence.input_ids))
        input_ids = np.array(sequence.input_ids)
        position = len(input_ids) - 1
        if pooling == "last_non_padding":  # where a classifier's forward pass applies its head
            pad_token_id = self.checkpoint.config.get_text_config().pad_token_id
            position = np.flatnonzero(input_ids != pad_token_id).item(-1)
        elif pooling == "prompt_end" and self.tokenizer.template:
            prompt_ids = input_ids[: sequence.completion_span.start]
            position = np.flatnonzero(prompt_ids == self.tokenizer.template.end_of_turn_token_id).item(-1)
        return range(position, position + 1)


class SharedExpert(Expert):
    """An expert that reads the hidden states of a judge's language model, and so loads no weights of its own.

    Args:
        language_model: The model whose weights are shared.
        cache: As in `Expert`.
    """

    def __init__(self, language_model: TransformersModel, cache: ResultCache | None = None) -> None:
        checkpoint = language_model.checkpoint
        super().__init__(
            checkpoint.name, checkpoint.dtype, str(checkpoint.device), checkpoint.revision, cache=cache
        )
        self._language_model = language_model
        self._shares_prefixes = language_model.shares_prefixes

    @property
    def model(self) -> PreTrainedModel:
        """The language model's weights, which are loaded on first access."""
        return self._language_model.model

    def release(self) -> None:
        """Free the shared weights until they are next needed."""
        self._language_model.release()


def resolve_expert_path(name: str) -> str:
    """Return a directory as an absolute path, which a saved fusion needs, and a Hub name unchanged."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _count_labels(checkpoint: Checkpoint, architecture: str, needs_remote_code: bool) -> int:
    """Return the number of outputs of the checkpoint's classification head, or 0 if it has none."""
    adapter_head_sizes = []
    for tensor_name, size in checkpoint.adapter_output_sizes.items():
        if tensor_name.startswith(("score", "classifier")):
            adapter_head_sizes.append(size)
    if adapter_head_sizes:
        return min(adapter_head_sizes)
    auto_map = getattr(checkpoint.config, "auto_map", {})
    is_remote_classifier = needs_remote_code and "AutoModelForSequenceClassification" in auto_map
    if architecture.endswith("ForSequenceClassification") or is_remote_classifier:
        return checkpoint.config.num_labels
    return 0
