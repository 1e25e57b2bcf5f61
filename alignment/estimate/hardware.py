"""The speed of a device: measured on this machine in about a second, or derived from a GPU's data sheet."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import torch
from transformers import LlamaConfig, LlamaModel

from reward.models.device import get_default_device, get_default_dtype, get_gpu_memory

# The fractions of a GPU's published rates that a model is assumed to reach.
GPU_COMPUTE_UTILIZATION = 0.4
GPU_BANDWIDTH_UTILIZATION = 0.7
# The assumed time in which Python launches the kernels of one layer.
GPU_LAYER_SECONDS = 7e-4
DEFAULT_GPU = "h100"

CPU_LAYER_WIDTH = 576
ACCELERATOR_LAYER_WIDTH = 2048
HEAD_SIZE = 64
SEQUENCE_LENGTH = 128
# More than the caches of most processors hold.
STREAMED_BYTES = 2**27
STREAMED_ROW_COUNT = 8
OVERHEAD_LAYER_COUNT = 8
REPEAT_COUNT = 5


@dataclass(frozen=True)
class GpuSpecification:
    """A GPU's published dense bfloat16 rate in TFLOP/s, memory bandwidth in GB/s, and memory in GB."""

    teraflops: float
    gigabytes_per_second: float
    gigabytes: float


# The SXM models, where there are several.
GPU_SPECIFICATIONS = {
    "a100-40gb": GpuSpecification(312, 1555, 40),
    "a100": GpuSpecification(312, 2039, 80),
    "l40s": GpuSpecification(362, 864, 48),
    "h100": GpuSpecification(989, 3350, 80),
    "h200": GpuSpecification(989, 4800, 141),
    "b200": GpuSpecification(2250, 8000, 180),
}


@dataclass(frozen=True)
class Hardware:
    """One device.

    Attributes:
        description: The device, and the source of its rates, as a sentence.
        flops: The operations per second that a transformer layer reaches on a large batch.
        bytes_per_second: The rate at which a small batch reads weights.
        layer_seconds: The fixed cost of calling one layer from Python.
        parameter_bytes: The size of a parameter in the default dtype.
        gpu_bytes: The GPU's memory. None for a device that is not a CUDA GPU.
    """

    description: str
    flops: float
    bytes_per_second: float
    layer_seconds: float
    parameter_bytes: int
    gpu_bytes: int | None


def select_hardware(gpu_name: str | None, needs_gpu: bool) -> Hardware:
    """Return the hardware to estimate for.

    Args:
        gpu_name: A key of `GPU_SPECIFICATIONS`. None selects this machine's default device.
        needs_gpu: Whether to assume `DEFAULT_GPU` if that device is not a CUDA GPU.
    """
    device = get_default_device()
    if gpu_name or (needs_gpu and device.type != "cuda"):
        return describe_gpu(gpu_name or DEFAULT_GPU)
    return measure_device(device)


def describe_gpu(name: str) -> Hardware:
    """Return the hardware of a key of `GPU_SPECIFICATIONS`."""
    gpu = GPU_SPECIFICATIONS[name]
    return Hardware(
        description=f"{name} (--gpu): an assumed {GPU_COMPUTE_UTILIZATION:.0%} of its published "
        f"{gpu.teraflops:,} TFLOP/s, and {GPU_BANDWIDTH_UTILIZATION:.0%} of its "
        f"{gpu.gigabytes_per_second:,} GB/s.",
        flops=GPU_COMPUTE_UTILIZATION * gpu.teraflops * 1e12,
        bytes_per_second=GPU_BANDWIDTH_UTILIZATION * gpu.gigabytes_per_second * 1e9,
        layer_seconds=GPU_LAYER_SECONDS,
        parameter_bytes=torch.bfloat16.itemsize,
        gpu_bytes=int(gpu.gigabytes * 1e9),
    )


@torch.inference_mode()
def measure_device(device: torch.device) -> Hardware:
    """Time transformer layers with random weights on `device`, in its default dtype."""
    dtype = get_default_dtype(device)
    width = CPU_LAYER_WIDTH if device.type == "cpu" else ACCELERATOR_LAYER_WIDTH
    with torch.random.fork_rng(devices=[]):
        sequence_count = 4 if device.type == "cpu" else 64
        seconds, parameter_count = _time_layers(width, 1, (sequence_count, SEQUENCE_LENGTH), device, dtype)
        flops = 2 * parameter_count * sequence_count * SEQUENCE_LENGTH / seconds
        overhead_seconds, _ = _time_layers(HEAD_SIZE, OVERHEAD_LAYER_COUNT, (1, 1), device, dtype)
        bytes_per_second = _measure_bandwidth(width, flops, device, dtype)
    name = f"CPU, threads: {torch.get_num_threads()}" if device.type == "cpu" else device.type
    return Hardware(
        description=f"this machine ({name}, {str(dtype).removeprefix('torch.')}): {flops / 1e9:,.0f} GFLOP/s "
        f"and {bytes_per_second / 1e9:,.1f} GB/s, measured just now on layers with random weights.",
        flops=flops,
        bytes_per_second=bytes_per_second,
        layer_seconds=overhead_seconds / OVERHEAD_LAYER_COUNT,
        parameter_bytes=dtype.itemsize,
        gpu_bytes=get_gpu_memory(device),
    )


def _time_layers(
    width: int, layer_count: int, input_shape: tuple[int, int], device: torch.device, dtype: torch.dtype
) -> tuple[float, int]:
    """Return the time of a forward pass, and the number of parameters."""
    config = LlamaConfig(
        vocab_size=4,
        hidden_size=width,
        intermediate_size=8 * width // 3 // HEAD_SIZE * HEAD_SIZE,
        num_hidden_layers=layer_count,
        num_attention_heads=width // HEAD_SIZE,
    )
    model = LlamaModel(config).to(device, dtype).eval()
    input_ids = torch.zeros(input_shape, dtype=torch.long, device=device)
    return _time_call(lambda: model(input_ids, use_cache=False), device), model.num_parameters()


def _measure_bandwidth(width: int, flops: float, device: torch.device, dtype: torch.dtype) -> float:
    """Time a decoding step's matrix products, and subtract the time of their arithmetic."""
    matrix_count = STREAMED_BYTES // (2 * width * width * dtype.itemsize)
    weights = torch.ones(matrix_count, 2 * width, width, device=device, dtype=dtype)
    inputs = torch.ones(STREAMED_ROW_COUNT, width, device=device, dtype=dtype)
    seconds = _time_call(lambda: [torch.nn.functional.linear(inputs, weight) for weight in weights], device)
    arithmetic_seconds = 2 * STREAMED_ROW_COUNT * weights.numel() / flops
    return weights.nbytes / max(seconds - arithmetic_seconds, seconds / 2)


def _time_call(function: Callable[[], object], device: torch.device) -> float:
    """Return the median duration after a warmup. With one thread, waiting for other processes is excluded."""
    uses_cpu_time = device.type == "cpu" and torch.get_num_threads() == 1
    read_clock = time.process_time if uses_cpu_time else time.perf_counter
    durations = []
    for _ in range(1 + REPEAT_COUNT):
        start = read_clock()
        function()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        durations.append(read_clock() - start)
    return max(median(durations[1:]), time.get_clock_info("process_time").resolution)
