"""Every use of PyTorch's undocumented API: the names of instruction sets, and CPU kernels.

`torch.cpu.get_capabilities` is the public form of the private `torch.cpu._is_*_supported` functions. It omits
the features of other architectures, so a missing key means "unsupported", and only a test detects a rename.
"""

from collections.abc import Callable

import torch
from torch import Tensor

AVX2_CAPABILITY = "avx2"
AVX512_BF16_CAPABILITY = "avx512_bf16"
AMX_CAPABILITY = "amx_tile"
TYPICAL_ROW_COUNT = 64  # a hint for the layout of packed weights


def cpu_supports_avx512_bf16() -> bool:
    """Return whether the CPU has the AVX-512 instructions for bfloat16."""
    return bool(torch.cpu.get_capabilities().get(AVX512_BF16_CAPABILITY, False))


def cpu_supports_amx() -> bool:
    """Return whether the CPU has Intel's Advanced Matrix Extensions (AMX)."""
    return bool(torch.cpu.get_capabilities().get(AMX_CAPABILITY, False))


def cpu_supports_onednn() -> bool:
    """Return whether `prepack_float_matmul` and `prepack_int8_matmul` have fast kernels on this CPU."""
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get(AVX2_CAPABILITY))


def prepack_float_matmul(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return a function that computes `linear(inputs, weight, bias)`, on a packed copy of float32 weights."""
    packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROW_COUNT)

    def multiply_inputs(inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, packed_weight, bias, "none", (), "")

    return multiply_inputs


def prepack_int8_matmul(weight: Tensor, scales: Tensor, zero_point: int) -> Callable[[Tensor], Tensor]:
    """Prepare an integer matrix product. `torch._int_mm`, the alternative, has no AVX2 kernel.

    Args:
        weight: An int8 matrix of shape [outputs, inputs].
        scales: The float32 factor of each output.
        zero_point: The uint8 value that represents an input of 0.

    Returns:
        A function from uint8 `inputs` to `(inputs - zero_point) @ weight.T * scales`, in float32.
    """
    packed_weight = torch.ops.onednn.qlinear_prepack(weight, None)
    weight_zero_points = torch.zeros(len(weight), dtype=torch.int64)
    weight_arguments = (packed_weight, scales, weight_zero_points, None)  # the last is the bias
    output_arguments = (1.0, 0, torch.float32, "none", (), "")  # scale, zero point, dtype and activation

    def multiply_inputs(inputs: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_pointwise(
            inputs, 1.0, zero_point, *weight_arguments, *output_arguments
        )

    return multiply_inputs


def compute_cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Run the CPU kernel of `scaled_dot_product_attention`, whose public form drops its second result.

    Returns:
        The attention output, and the log-sum-exp of each query's scores in float32.
    """
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(query, key, value, attn_mask=bias, scale=scale)
