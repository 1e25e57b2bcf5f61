"""Default device and dtype, and freeing device memory."""

import gc
from dataclasses import dataclass

import psutil
import torch
from accelerate.utils import is_cuda_available, is_mps_available, parse_choice_from_env, parse_flag_from_env

from reward.errors import InputError
from reward.models.torch_compat import cpu_supports_avx512_bf16

DTypeLike = str | torch.dtype | None

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class DeviceMemory:
    """The memory of a device.

    Attributes:
        total_bytes: Its size.
        free_bytes: What this process can still allocate.
    """

    total_bytes: int
    free_bytes: int


def get_default_device() -> torch.device:
    """Return the CUDA device of this rank if there is any, else MPS if it is available, else the CPU."""
    if is_cuda_available():
        local_rank = int(parse_choice_from_env("LOCAL_RANK", "0"))
        return torch.device("cuda", local_rank % torch.cuda.device_count())
    return torch.device("mps" if is_mps_available() else "cpu")


def get_default_dtype(device: torch.device) -> torch.dtype:
    """Choose bfloat16 if the hardware supports it natively. Emulated, it is slower than float32.

    Args:
        device: The device that runs the model.

    Returns:
        bfloat16 if it is native. Otherwise float16 on CUDA, and float32 on other devices.
    """
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "cpu" and cpu_supports_avx512_bf16():
        return torch.bfloat16
    return torch.float32


def resolve_dtype(dtype: DTypeLike, device: torch.device) -> torch.dtype:
    """Convert a `dtype` argument to a `torch.dtype`.

    Args:
        dtype: A dtype, a key of `DTYPES`, or "auto" or None for the default of `device`. "int8", which
            only an NLI judge applies, also gives the default.
        device: The device that runs the model.

    Returns:
        The dtype to load the weights in.

    Raises:
        InputError: If `dtype` is an unknown name.
    """
    if dtype in (None, "auto", "int8"):
        return get_default_dtype(device)
    if not isinstance(dtype, str):
        return dtype
    if dtype not in DTYPES:
        raise InputError(f"`dtype` must be one of auto, {', '.join(DTYPES)}; got {dtype!r}.")
    return DTYPES[dtype]


def get_kernel_kwargs() -> dict[str, bool]:
    """Return the `from_pretrained` arguments that disable Hub kernels unless `USE_HUB_KERNELS` is set.

    On a GPU, transformers downloads compiled kernels from the Hub by default, and fails if it cannot.
    """
    return {"use_kernels": parse_flag_from_env("USE_HUB_KERNELS")}


def get_gpu_memory(device: torch.device) -> int | None:
    """Return the total memory of a CUDA device in bytes, or None for another type of device."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def get_device_memory(device: torch.device) -> DeviceMemory:
    """Measure the memory of a CUDA device, or for another type of device, the host's memory."""
    if device.type != "cuda":
        host_memory = psutil.virtual_memory()
        return DeviceMemory(host_memory.total, host_memory.available)
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    # The driver counts the blocks that PyTorch keeps for reuse as allocated.
    reusable_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return DeviceMemory(total_bytes, free_bytes + reusable_bytes)


def free_memory() -> None:
    """Collect unreferenced tensors, and return their GPU memory to the driver."""
    gc.collect()
    torch.cuda.empty_cache()
