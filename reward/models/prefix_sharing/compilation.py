"""Compiling a model's layers, once a run has done enough work to repay it."""

import logging
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from reward.models.prefix_sharing.architectures import get_text_model, has_experts

logger = logging.getLogger(__name__)

# About a minute of an 8B model on an H100. It is not a duration, so that a rerun gives the same scores.
COMPILE_AFTER_TOKENS = 2_000_000


def get_compilation_threshold(device: torch.device) -> int | None:
    """Return the default `threshold_tokens` of a device. PyTorch's own switches disable compilation."""
    # With compilation disabled, FlexAttention would store every score.
    is_disabled = "1" in (os.environ.get("TORCH_COMPILE_DISABLE"), os.environ.get("TORCHDYNAMO_DISABLE"))
    return COMPILE_AFTER_TOKENS if device.type == "cuda" and not is_disabled else None


class CompilationPolicy:
    """Decides whether a call runs compiled, and falls back to eager execution if compilation fails.

    Args:
        threshold_tokens: The number of tokens to run eagerly first. None never compiles.
    """

    def __init__(self, threshold_tokens: int | None) -> None:
        self.threshold_tokens = threshold_tokens
        self._token_count = 0

    def run_call[Result](self, call: Callable[[bool], Result], token_count: int) -> Result:
        """Run a call of the model.

        Args:
            call: Receives whether to use the compiled layers. It may be called twice.
            token_count: The amount of work in the call.

        Returns:
            The result of `call`.
        """
        self._token_count += token_count
        if self.threshold_tokens is None or self._token_count < self.threshold_tokens:
            return call(False)
        try:
            return call(True)
        except torch.OutOfMemoryError:
            raise
        # The compiler's errors have no common class. Any other error recurs in the eager call.
        except Exception as error:
            self.threshold_tokens = None
            cause = f"{type(error).__name__}: {str(error).partition('\n')[0]}"
            logger.warning("torch.compile failed, so the model runs more slowly, uncompiled. (%s)", cause)
        return call(False)


def add_compiled_layers(model: PreTrainedModel) -> None:
    """Make the layers run compiled when their `TokenMixer` has `is_compiled`. Nothing compiles until then.

    The layers share their compiled code, which serves any number of tokens once it has seen two.

    Args:
        model: A model on which `enable_shared_attention` was called. It is modified in place. Its last layer
            stays eager, because it skips unread tokens. So do layers with experts, whose shapes vary.
    """
    if not has_experts(model):
        for layer in get_text_model(model).layers[:-1]:
            layer.forward = partial(_dispatch_layer, layer)


@cache
def get_compiled_forward(layer_class: type[nn.Module]) -> Callable[..., Tensor]:
    """Return the compiled `forward` method of a class of decoder layers."""
    # `dynamic=True` would also apply to FlexAttention inside the layer, and make its mask's sizes symbolic.
    return torch.compile(layer_class.forward)


def _dispatch_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    mixer = kwargs.get("mixer")
    layer_class: Any = type(layer)
    forward = get_compiled_forward(layer_class) if mixer and mixer.is_compiled else layer_class.forward
    return forward(layer, *args, **kwargs)
