"""Replaying a forward pass as a CUDA graph.

Python launches the two thousand kernels of a decoding step more slowly than a GPU runs them.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from reward.models.token_counter import add_tokens

CUDA_STEPS_PER_PLAN = 64


def get_steps_per_plan(device: torch.device) -> int:
    """Return the number of consecutive decoding steps that have the same tensor shapes on `device`.

    A CUDA graph needs static shapes. A CPU gains more from dropping finished rows after every step.
    """
    return CUDA_STEPS_PER_PLAN if device.type == "cuda" else 1


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream that all graphs of `device` share, because every stream allocates a workspace."""
    return torch.cuda.Stream(device)


class CUDAGraphRunner:
    """Calls a function with inputs of static shapes: as a CUDA graph on CUDA, and eagerly on other devices.

    Args:
        function: A function of tensors, which must not read any tensor's value into Python.
        device: The device to run on.
        can_capture: False if `function` has dynamic shapes, so that it must run eagerly on CUDA too.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device, can_capture: bool) -> None:
        self._uses_graph = can_capture and device.type == "cuda"
        self.function = function
        self.device = device
        self._static_inputs: list[Tensor] = []
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        """Run the function.

        Args:
            inputs: Tensors on any device, with the same shapes in every call.

        Returns:
            The function's result. The next call may overwrite it.
        """
        # The first call is an eager warmup, so that libraries select their kernels outside the capture.
        if not self._static_inputs or not self._uses_graph:
            self._static_inputs = [tensor.to(self.device) for tensor in inputs]
            return self.function(*self._static_inputs)

        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        with torch.cuda.device(self.device):
            if self._graph is None:
                self._graph = self._capture_graph()
            else:
                add_tokens(inputs[0].numel())  # The token IDs. A replay does not run the counting hook.
            self._graph.replay()
        return self._static_output

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets other threads, such as NCCL's, use the GPU during the capture.
        stream = _get_capture_stream(self.device)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self._static_output = self.function(*self._static_inputs)
        return graph
