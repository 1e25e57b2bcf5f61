"""Loading a LoRA adapter onto its base model, for inference or for further training."""

import re
from textwrap import shorten
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedModel

from reward.errors import InputError

if TYPE_CHECKING:
    from peft import PeftModel

    from reward.models.checkpoints import Checkpoint

MAX_ERROR_CHARACTERS = 300
# PEFT saves resized embeddings that are in `modules_to_save` a second time, under a key that it rejects.
REDUNDANT_KEY_SUFFIX = ".modules_to_save.weight"


def load_adapter(base_model: PreTrainedModel, adapter: Checkpoint, **peft_kwargs: Any) -> PeftModel:
    """Load an adapter, with the tokens that it adds to the vocabulary.

    Args:
        base_model: The adapter's base model. It is modified in place.
        adapter: The adapter's checkpoint.
        peft_kwargs: Passed to `PeftModel.from_pretrained`.

    Returns:
        The model with the adapter.

    Raises:
        InputError: If any weight of the adapter is missing or does not fit the model.
    """
    from peft import PeftModel  # PEFT is slow to import.

    vocab_size = _get_new_vocab_size(base_model, adapter)
    if vocab_size:
        base_model.resize_token_embeddings(vocab_size, mean_resizing=False)
    if any(name.endswith(REDUNDANT_KEY_SUFFIX) for name in adapter.adapter_output_sizes):
        peft_kwargs["key_mapping"] = {f"{re.escape(REDUNDANT_KEY_SUFFIX)}$": ".weight"}
    try:
        return PeftModel.from_pretrained(
            base_model, adapter.name, revision=adapter.revision, strict_adapter_check="error", **peft_kwargs
        )
    except (RuntimeError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise InputError(
            f"The adapter {adapter.name} does not fit {type(base_model).__name__}, the class of its base "
            f"model: {shorten(str(error), MAX_ERROR_CHARACTERS)}. Check `base_model_name_or_path` in its "
            "adapter_config.json, or merge it into the class that it was trained on."
        ) from None


def _get_new_vocab_size(base_model: PreTrainedModel, adapter: Checkpoint) -> int | None:
    """Return the number of embeddings that the adapter needs, or None if the base model has that number."""
    assert adapter.base is not None
    embeddings = base_model.get_input_embeddings()
    module_name = next(name for name, module in base_model.named_modules() if module is embeddings)
    base_size = base_model.config.get_text_config().vocab_size
    for parameter_name in (f"{module_name}.weight", f"{module_name}.base_layer.weight"):
        if saved_size := adapter.adapter_output_sizes.get(parameter_name):
            return saved_size if saved_size != base_size else None
    # Some base models, such as Gemma 3, have more tokens than embeddings themselves.
    token_count = len(adapter.tokenizer)
    if token_count > base_size and token_count > len(adapter.base.tokenizer):
        return token_count
    return None
