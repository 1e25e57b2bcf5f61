"""The child process that runs a vLLM engine, seen from its parent.

The engine needs a separate process: inside a training rank it would join that rank's process group, and it
frees all of its GPU memory only by exiting.
"""

import os
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from reward.errors import InputError

# The engine must not inherit the distributed configuration of torchrun or accelerate.
LAUNCHER_ENV_VAR_PREFIXES = (
    "RANK",
    "LOCAL_",
    "WORLD_SIZE",
    "GROUP_",
    "ROLE_",
    "MASTER_",
    "TORCHELASTIC_",
    "ACCELERATE_",
)
SHUTDOWN_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class VllmRequest:
    """A request to the engine.

    Attributes:
        prompt_ids: The token IDs of the prompt.
        sampling_kwargs: The arguments of `vllm.SamplingParams`, and optionally a JSON `schema`.
    """

    prompt_ids: list[int]
    sampling_kwargs: Mapping[str, object]


@dataclass(frozen=True)
class VllmOutput:
    """A completion from the engine.

    Attributes:
        token_ids: The generated tokens, any stop token included.
        finished: False if the completion was truncated at the token limit.
        first_token_logprobs: The requested log-probabilities at the first position, by token ID.
    """

    token_ids: list[int]
    finished: bool
    first_token_logprobs: dict[int, float]


class VllmProcess:
    """Starts `vllm_worker.py`, and communicates with it over a pipe.

    Args:
        engine_kwargs: The arguments of `vllm.LLM`.
        adapter_path: The directory of a LoRA adapter to apply, or None.
        gpu_index: The engine's GPU, as an index into the visible devices. None leaves all of them visible.
        python_executable: The interpreter of the environment that has vLLM. None is the current interpreter.
    """

    def __init__(
        self,
        engine_kwargs: Mapping[str, object],
        adapter_path: str | None,
        gpu_index: int | None,
        python_executable: str | None,
    ) -> None:
        self._connection, worker_connection = Pipe()
        worker_script = Path(__file__).with_name("vllm_worker.py")
        process = subprocess.Popen(
            [python_executable or sys.executable, "-P", worker_script, str(worker_connection.fileno())],
            env=_build_worker_environment(gpu_index),
            pass_fds=[worker_connection.fileno()],
        )
        worker_connection.close()
        self._finalizer = weakref.finalize(self, _stop_worker, self._connection, process)
        self._connection.send((engine_kwargs, adapter_path))

    def generate(self, requests: Sequence[VllmRequest]) -> list[list[VllmOutput]]:
        """Run a batch of requests.

        Args:
            requests: The requests to run.

        Returns:
            The completions of each request.

        Raises:
            InputError: If the process has exited.
        """
        # Only built-in types are sent, because the worker cannot import this package.
        try:
            self._connection.send([(request.prompt_ids, request.sampling_kwargs) for request in requests])
            results = self._connection.recv()
        except EOFError, OSError:
            raise InputError(
                "vLLM stopped with the error above. Finished results are cached: fix the error, and run the "
                "same command. To run without vLLM, pass --generation_backend transformers and no vllm: name."
            ) from None
        outputs = []
        for completions in results:
            outputs.append([VllmOutput(*completion) for completion in completions])
        return outputs

    def stop(self) -> None:
        """Stop the process. This also happens on garbage collection and at exit."""
        self._finalizer()


def _build_worker_environment(gpu_index: int | None) -> dict[str, str]:
    environment = {"VLLM_NO_USAGE_STATS": "1"}
    for name, value in os.environ.items():
        if not name.startswith(LAUNCHER_ENV_VAR_PREFIXES):
            environment[name] = value
    if gpu_index is not None:
        visible_devices = environment.get("CUDA_VISIBLE_DEVICES")
        device = visible_devices.split(",")[gpu_index] if visible_devices else str(gpu_index)
        environment["CUDA_VISIBLE_DEVICES"] = device
    return environment


def _stop_worker(connection: Connection, process: subprocess.Popen[bytes]) -> None:
    connection.close()
    try:
        process.wait(SHUTDOWN_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.terminate()
