"""Linear layers with a second copy of their weights in oneDNN's layout, for decoding on an x86 CPU.

An ordinary matrix product repacks its weights in every call. With the few rows of a decoding step, that
takes as long as the product itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from reward.models.device import get_device_memory
from reward.models.torch_compat import cpu_supports_onednn, prepack_float_matmul

# The copies may take this fraction of the machine's memory. Free memory would make results vary by run.
MAX_MEMORY_FRACTION = 0.2
# With more rows, as in a prefill, the ordinary product is faster.
MAX_PACKED_ROWS = 128

_packed_forwards: WeakKeyDictionary[nn.Module, Callable[[Tensor], Tensor]] = WeakKeyDictionary()


@contextmanager
def use_packed_weights(model: nn.Module) -> Iterator[None]:
    """Run the float32 CPU linear layers of a model on packed weights, if those fit in memory.

    Args:
        model: A model whose weights never change. The copies are made once, and are freed with the model.
    """
    layers = _list_packable_layers(model)
    for layer in layers:
        if layer not in _packed_forwards:
            _packed_forwards[layer] = _build_packed_forward(layer.weight, layer.bias)
    for layer in layers:
        vars(layer)["forward"] = _packed_forwards[layer]
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _build_packed_forward(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    multiply_packed = prepack_float_matmul(weight, bias)

    def compute_outputs(inputs: Tensor) -> Tensor:
        if inputs.shape[:-1].numel() <= MAX_PACKED_ROWS:
            return multiply_packed(inputs)
        return nn.functional.linear(inputs, weight, bias)

    return compute_outputs


def _list_packable_layers(model: nn.Module) -> list[nn.Linear]:
    layers = []
    for module in model.modules():
        # A subclass, or an instance with its own `forward`, computes more than the product.
        if type(module) is not nn.Linear or "forward" in vars(module):
            continue
        if module.weight.is_cpu and module.weight.dtype == torch.float32:
            layers.append(module)
    max_bytes = MAX_MEMORY_FRACTION * get_device_memory(torch.device("cpu")).total_bytes
    fits_in_memory = sum(layer.weight.nbytes for layer in layers) <= max_bytes
    return layers if fits_in_memory and cpu_supports_onednn() else []
