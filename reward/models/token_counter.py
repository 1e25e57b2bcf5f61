"""A process-wide count of the token positions that in-process models have computed, padding included."""

import threading
from contextlib import suppress

from torch import Tensor, nn
from transformers import PreTrainedModel

_lock = threading.Lock()
_token_count = 0


def count_input_tokens(model: PreTrainedModel) -> None:
    """Add the input of each later forward pass of `model` to the count. Call it once for each model."""
    with suppress(NotImplementedError):  # A custom architecture need not expose its embeddings.
        model.get_input_embeddings().register_forward_pre_hook(_count_token_ids)


def add_tokens(token_count: int) -> None:
    """Count tokens that were computed without a Python forward pass, such as by a CUDA graph."""
    global _token_count
    with _lock:
        _token_count += token_count


def get_token_count() -> int:
    """Return the number of tokens that this process has computed."""
    return _token_count


def _count_token_ids(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    if inputs:
        add_tokens(inputs[0].numel())
