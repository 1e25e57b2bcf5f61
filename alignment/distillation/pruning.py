"""Layer pruning of an NLI student: greedy removal of the layers that matter least to its agreement."""

from collections.abc import Callable, Sequence

from torch import nn
from tqdm import tqdm
from transformers import PreTrainedModel

from reward.errors import InputError


def find_layer_stack(model: PreTrainedModel) -> nn.ModuleList:
    """Return the model's transformer layers.

    Raises:
        InputError: If the model does not have exactly one stack of layers, as in an encoder-decoder.
    """
    stacks = []
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            stacks.append(module)
    if len(stacks) != 1:
        raise InputError(
            f"The layers of {model.name_or_path} cannot be pruned, because they are not one stack. "
            "Pass --student_layers 0, or an encoder as --model_name_or_path."
        )
    return stacks[0]


def keep_layers(model: PreTrainedModel, layer_indices: Sequence[int]) -> None:
    """Remove every other layer from `model`, in place, and update its configuration."""
    stack = find_layer_stack(model)
    _replace_layers(stack, [stack[index] for index in layer_indices])
    if layer_types := getattr(model.config, "layer_types", None):
        model.config.layer_types = [layer_types[index] for index in layer_indices]
    model.config.num_hidden_layers = len(layer_indices)


def select_layers(
    model: PreTrainedModel, layer_count: int, measure_quality: Callable[[], float]
) -> list[int]:
    """Remove one layer at a time, each time the one without which the model is best.

    The first layer stays, because some architectures give it other weights than the rest.

    Args:
        model: The model. It is unchanged afterwards.
        layer_count: The number of layers to keep.
        measure_quality: Evaluates `model` with its current layers. Higher is better.

    Returns:
        The indices of the remaining layers, in ascending order.
    """
    stack = find_layer_stack(model)
    layers = list(stack)

    def measure_subset(indices: list[int]) -> float:
        _replace_layers(stack, [layers[index] for index in indices])
        return measure_quality()

    kept_indices = list(range(len(layers)))
    try:
        for _ in tqdm(range(len(layers) - layer_count), desc="pruning"):
            subsets = [kept_indices[:end] + kept_indices[end + 1 :] for end in range(1, len(kept_indices))]
            kept_indices = max(subsets, key=measure_subset)
    finally:
        _replace_layers(stack, layers)
    return kept_indices


def _replace_layers(stack: nn.ModuleList, layers: Sequence[nn.Module]) -> None:
    del stack[:]
    stack.extend(layers)
