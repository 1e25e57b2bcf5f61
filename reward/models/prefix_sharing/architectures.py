"""The architectures that prefix sharing reproduces, and what the engine needs to know about them."""

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

# The types of text model. Tokens interact only through attention or Gated DeltaNet. Each has a test.
PREFIX_SHARING_MODEL_TYPES = {
    "gemma2",
    "gemma3_text",
    "gemma4_text",
    "gpt_oss",
    "llama",
    "llama4_text",
    "ministral3",
    "mistral",
    "mixtral",
    "olmo3",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_moe",
    "smollm3",
}
# The multimodal models that pass text to their text model unchanged. Others add cross-attention, for example.
MULTIMODAL_MODEL_TYPES = {"gemma3", "gemma4", "llama4", "mistral3", "qwen3_5", "qwen3_5_moe"}
# These RoPE types rescale positions by the longest sequence in the batch.
BATCH_DEPENDENT_ROPE_TYPES = ("dynamic", "longrope")


def find_sharing_obstacle(config: PreTrainedConfig) -> str | None:
    """Return why prefix sharing cannot reproduce the model that `config` describes, or None if it can."""
    text_config = config.get_text_config()
    if text_config is not config and config.model_type not in MULTIMODAL_MODEL_TYPES:
        return f"its model_type {config.model_type!r} is not supported"
    if text_config.model_type not in PREFIX_SHARING_MODEL_TYPES:
        return f"its model_type {text_config.model_type!r} is not supported"
    rope_parameters = str(getattr(text_config, "rope_parameters", None))
    for rope_type in BATCH_DEPENDENT_ROPE_TYPES:
        if rope_type in rope_parameters:
            return f"its rope_type {rope_type!r} depends on the length of the batch"
    if getattr(text_config, "use_bidirectional_attention", None) in (True, "all"):
        return "its attention is bidirectional"
    return None


def get_text_model(model: PreTrainedModel) -> PreTrainedModel:
    """Return the module that has the embeddings and the layers, without any head or vision encoder."""
    decoder = model.get_decoder()
    return getattr(decoder, "model", decoder)  # Llama 4's decoder has a head


def has_experts(model: PreTrainedModel) -> bool:
    """Return whether `model` has mixture-of-experts layers, whose tensor shapes depend on the tokens."""
    return any(name.endswith(".experts") for name, _ in get_text_model(model).layers.named_modules())


def list_token_wise_modules(layer: nn.Module) -> list[nn.Module]:
    """Return the modules of a decoder layer whose output for a token affects no other token in that layer."""
    names = {"self_attn.q_proj", "self_attn.o_proj", "linear_attn.out_proj", "mlp", "feed_forward"}
    return [module for name, module in layer.named_modules() if name in names]


def apply_logit_softcap(model: PreTrainedModel, logits: Tensor) -> Tensor:
    """Bound the output of the model's head as its `forward` does. Only Gemma 2 and 4 have a bound."""
    softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    return (logits / softcap).tanh() * softcap if softcap else logits
