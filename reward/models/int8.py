"""Linear layers with int8 weights and activations, for inference on an x86 CPU.

Each token has its own activation scale, and every sum is over integers. A token's output is therefore the
same in any batch, bit for bit. An approximate equality would not suffice: rounding amplifies any difference.

A few channels of a transformer's activations are far larger than the rest, and would determine the scale. So
the input is centered, rescaled per channel and rotated, and the weights absorb the inverse transformation.

Shape suffixes: T tokens, I input features, O output features.
"""

import logging
from collections.abc import Callable
from functools import cache, partial
from math import isqrt
from typing import cast

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

from reward.models.device import DTypeLike
from reward.models.torch_compat import cpu_supports_onednn, prepack_int8_matmul

logger = logging.getLogger(__name__)

INT8 = "int8"
ROTATION_SIZE = 64
# In narrower models, converting the activations costs more than the integer products save.
MIN_HIDDEN_SIZE = 256
# AVX2 adds pairs of products in 16 bits, which saturate unless 2 * 255 * weight is below 2**15.
MAX_WEIGHT = 64
MAX_ACTIVATION = 127
ZERO_POINT = 128
# A typical input is rounded to an integer of this size, so that the rotation's float32 sums are exact.
FIXED_POINT_SCALE = 256
# The granularity of a channel's offset, in the same units. It hides rounding errors of the calibration pass.
OFFSET_STEP = 64


def should_use_int8(dtype: DTypeLike, device: torch.device, hidden_size: int) -> bool:
    """Return whether int8 was requested, and has fast kernels for a model.

    Args:
        dtype: The `dtype` argument as the user passed it.
        device: The device that runs the model. It must be an x86 CPU with AVX2.
        hidden_size: The width of the model.
    """
    return dtype == INT8 and device.type == "cpu" and hidden_size >= MIN_HIDDEN_SIZE and cpu_supports_onednn()


def report_unused_int8(model_name: str, dtype: torch.dtype) -> None:
    """Log that a model for which int8 was requested runs in `dtype`."""
    logger.warning(
        '%s runs in %s: dtype="int8" applies only to a DeBERTa v3 NLI judge on an x86 CPU with AVX2.',
        model_name,
        str(dtype).removeprefix("torch."),
    )


class Int8Linear(nn.Module):
    """A replacement for a frozen float32 `nn.Linear`.

    Args:
        linear: The layer. Its `in_features` must be a multiple of `ROTATION_SIZE`.
        calibration_inputs_TI: Typical inputs of the layer. They affect only its rounding error.
    """

    def __init__(self, linear: nn.Linear, calibration_inputs_TI: Tensor) -> None:
        super().__init__()
        self._rotation = _create_rotation()
        self._input_scales_I, self._input_offsets_I = _calibrate_inputs(linear.weight, calibration_inputs_TI)

        weight_OI = linear.weight / self._input_scales_I
        self._bias_O = -(weight_OI.double() @ self._input_offsets_I.double()).float()
        if linear.bias is not None:
            self._bias_O += linear.bias

        rotated_OI = self._rotate_rows(weight_OI) / ROTATION_SIZE
        weight_scales_O = rotated_OI.abs().amax(1).clamp(min=torch.finfo().tiny) / MAX_WEIGHT
        quantized_OI = rotated_OI.div_(weight_scales_O[:, None]).round_().to(torch.int8)
        self._multiply = prepack_int8_matmul(quantized_OI, weight_scales_O, ZERO_POINT)

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply the layer to float32 `inputs` of shape [..., in_features]."""
        inputs_TI = inputs.reshape(-1, inputs.shape[-1])
        fixed_point_TI = torch.addcmul(self._input_offsets_I, inputs_TI, self._input_scales_I).round_()
        rotated_TI = self._rotate_rows(fixed_point_TI)

        magnitudes_T = torch.maximum(rotated_TI.amax(1), -rotated_TI.amin(1))
        scales_T1 = magnitudes_T.clamp_(min=1)[:, None] / MAX_ACTIVATION
        # The conversion truncates, so adding 0.5 rounds. It is vectorized only by way of int32.
        quantized_TI = rotated_TI.div_(scales_T1).add_(ZERO_POINT + 0.5).int().to(torch.uint8)
        outputs_TO = self._multiply(quantized_TI).mul_(scales_T1).add_(self._bias_O)
        return outputs_TO.view(*inputs.shape[:-1], -1)

    def _rotate_rows(self, rows: Tensor) -> Tensor:
        return (rows.reshape(-1, ROTATION_SIZE) @ self._rotation).view(rows.shape)


@torch.no_grad()
def quantize_linear_layers(module: nn.Module, run_calibration: Callable[[], object]) -> None:
    """Replace the linear layers of a frozen float32 module by `Int8Linear` layers.

    Args:
        module: Modified in place. Exclude the model's head, whose rounding errors nothing averages out.
            A layer that `run_calibration` does not call, or whose width is unsupported, stays in float32.
        run_calibration: Runs the model once, on a fixed text of about 100 tokens.
    """
    inputs_by_name: dict[str, Tensor] = {}

    def record_inputs(name: str, _layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        inputs_by_name[name] = args[0].flatten(0, -2).clone()

    hooks = []
    for name, layer in module.named_modules():
        if type(layer) is nn.Linear and layer.in_features % ROTATION_SIZE == 0:
            hooks.append(layer.register_forward_pre_hook(partial(record_inputs, name)))
    run_calibration()
    for hook in hooks:
        hook.remove()

    for name, inputs_TI in inputs_by_name.items():
        module.set_submodule(name, Int8Linear(cast(nn.Linear, module.get_submodule(name)), inputs_TI))


@cache
def _create_rotation() -> Tensor:
    """Return a Hadamard matrix whose rows' signs spread a constant input evenly over the outputs."""
    signs = hadamard(isqrt(ROTATION_SIZE)).reshape(-1, 1)
    return torch.tensor(signs * hadamard(ROTATION_SIZE), dtype=torch.float32)


def _calibrate_inputs(weight_OI: Tensor, inputs_TI: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale and the offset that convert each input channel to fixed point.

    As in SmoothQuant, a scale divides a channel's magnitude evenly between the activations and the weights.
    It is a power of two, so that multiplying by it is exact.
    """
    centers_I = inputs_TI.median(0).values
    deviations_I = (inputs_TI - centers_I).square().mean(0).sqrt()
    deviations_I += deviations_I.median() / 2 + 1e-3 * inputs_TI.abs().mean() + 1e-12
    weight_norms_I = weight_OI.square().mean(0).sqrt() + 1e-12

    scales_I = (weight_norms_I / deviations_I).sqrt()
    scales_I *= FIXED_POINT_SCALE / (scales_I * deviations_I).median()
    scales_I = scales_I.log2().round().exp2()
    return scales_I, -(centers_I * scales_I / OFFSET_STEP).round() * OFFSET_STEP
