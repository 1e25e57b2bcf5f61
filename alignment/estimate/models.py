"""The sizes of a model that determine its speed, from its configuration or else from its name."""

import re
from dataclasses import dataclass
from enum import Enum, auto

import torch
from transformers import PreTrainedConfig

from alignment.estimate.data_profile import TokenCounter
from reward.checklist.judges.entailment import get_nli_label_ids
from reward.errors import InputError
from reward.models.checkpoints import Checkpoint
from reward.models.loading import get_model_path, uses_transformers_backend
from reward.models.prefix_sharing.attention import can_share_prefixes
from reward.models.shapes import ModelShape, can_generate, read_model_shape
from reward.network import is_url

CHARACTERS_PER_TOKEN = 4
SIZE_PATTERN = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)([BM])\b", re.IGNORECASE)
# The proportions of a recent dense model, for one that is known only by its parameter count.
WIDTH_PER_LAYER = 128
TYPICAL_KV_WIDTH = 1024
TYPICAL_VOCAB_SIZE = 150_000
MATRICES_PER_EXPERT = 3


class SizeSource(Enum):
    """Where a model's size comes from."""

    CONFIG = auto()
    NAME = auto()
    SERVED = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class ModelCost:
    """A model, as far as the estimate knows it. One that is served or unknown has sizes of zero.

    Attributes:
        shape: Its sizes in bfloat16.
        source: Where they come from.
        layer_parameters: The parameters outside the embeddings.
        active_parameters: Those of them that each token uses, which are fewer in a mixture of experts.
        shares_prefixes: Whether it computes a prefix of several prompts once.
        uses_vllm: Whether it runs in a vLLM engine.
        is_nli_model: Whether it is an entailment classifier.
    """

    shape: ModelShape
    source: SizeSource
    layer_parameters: float = 0
    active_parameters: float = 0
    shares_prefixes: bool = True
    uses_vllm: bool = False
    is_nli_model: bool = False


class ModelReader:
    """Reads each model's configuration once.

    Attributes:
        models: The models that were read, by name.
    """

    def __init__(self) -> None:
        self.models: dict[str, ModelCost] = {}

    def read_model(self, name: str) -> ModelCost:
        """Describe a model. `name` is any name that `load_model` accepts. It never raises for a bad name."""
        if name not in self.models:
            self.models[name] = _describe_model(name)
        return self.models[name]

    def create_token_counter(self, name: str) -> tuple[TokenCounter, str]:
        """Return a function that counts tokens as the model `name` does, and a description of it."""
        if self.read_model(name).source is SizeSource.CONFIG:
            try:
                tokenizer = Checkpoint(get_model_path(name)).tokenizer
            except OSError, ValueError:
                pass
            else:
                return lambda text: len(tokenizer.tokenize(text, verbose=False)), "the policy's tokenizer"
        description = f"{CHARACTERS_PER_TOKEN} characters per token, as the policy's tokenizer is unavailable"
        return lambda text: len(text) // CHARACTERS_PER_TOKEN, description


def _describe_model(name: str) -> ModelCost:
    if is_url(name):
        return ModelCost(_create_empty_shape(name), SizeSource.SERVED)
    try:
        checkpoint = Checkpoint(get_model_path(name), torch.bfloat16)
        shape = read_model_shape(checkpoint)
    except InputError, OSError, ValueError, AttributeError:
        return _guess_model(name)
    config = checkpoint.config
    has_own_head = can_generate(checkpoint) and not getattr(config, "tie_word_embeddings", False)
    embedding_parameters = (2 if has_own_head else 1) * shape.vocab_size * shape.hidden_size
    layer_parameters = max(0, shape.parameter_count - embedding_parameters)
    uses_vllm = not uses_transformers_backend(name)
    return ModelCost(
        shape,
        SizeSource.CONFIG,
        layer_parameters,
        active_parameters=max(0, layer_parameters - _count_idle_parameters(config.get_text_config())),
        shares_prefixes=uses_vllm or can_share_prefixes(config),
        uses_vllm=uses_vllm,
        is_nli_model=get_nli_label_ids(config) is not None,
    )


def _count_idle_parameters(config: PreTrainedConfig) -> float:
    """Return the parameters of the experts that a token is not routed to."""
    expert_count = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    active_count = getattr(config, "num_experts_per_tok", None)
    if not expert_count or not active_count:
        return 0
    expert_width = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    layer_count = len(getattr(config, "moe_layers", None) or range(config.num_hidden_layers))
    return (
        layer_count * (expert_count - active_count) * MATRICES_PER_EXPERT * config.hidden_size * expert_width
    )


def _guess_model(name: str) -> ModelCost:
    """Describe a dense model of the size that a name such as "Qwen/Qwen3-8B" states."""
    match = SIZE_PATTERN.search(name)
    if match is None:
        return ModelCost(_create_empty_shape(name), SizeSource.UNKNOWN)
    parameter_count = int(float(match[1]) * (1e9 if match[2].upper() == "B" else 1e6))
    # A layer has about 12 * width**2 parameters.
    width = round((WIDTH_PER_LAYER * parameter_count / 12) ** (1 / 3))
    layer_count = max(1, width // WIDTH_PER_LAYER)
    shape = ModelShape(
        name=get_model_path(name),
        parameter_count=parameter_count,
        weight_bytes=parameter_count * torch.bfloat16.itemsize,
        kv_bytes_per_token=2 * layer_count * min(width, TYPICAL_KV_WIDTH) * torch.bfloat16.itemsize,
        layer_count=layer_count,
        hidden_size=width,
        vocab_size=TYPICAL_VOCAB_SIZE,
    )
    uses_vllm = not uses_transformers_backend(name)
    return ModelCost(shape, SizeSource.NAME, parameter_count, parameter_count, uses_vllm=uses_vllm)


def _create_empty_shape(name: str) -> ModelShape:
    return ModelShape(name, 0, 0, 0, 0, 0, 0)
