"""The baselines on vLLM: its engine, and the `autochecklist` and `rubric` libraries on its server.

The libraries run in a separate Python environment, through `peer_client.py`.
"""

import json
import os
import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.servers import wait_for_server
from reward.checklist.judges import JudgeInput
from reward.models.backends.vllm_model import VLLM_PYTHON_ENV_VAR, VllmModel
from reward.models.checkpoints import Checkpoint
from reward.models.device import get_default_device

PEER_NAMES = ("autochecklist, item", "autochecklist, batch", "rubric, one-shot")
HOST = "127.0.0.1"
MEMORY_UTILIZATION = 0.25
# vLLM shares a prefix only in whole blocks. Its default on a CPU is 128 tokens, and on a GPU 16.
CPU_BLOCK_SIZE = 32
CLIENT_SCRIPT = Path(__file__).with_name("peer_client.py")


def get_engine_options() -> dict[str, float]:
    """Return the options of every vLLM engine that is a baseline."""
    options = {"gpu_memory_utilization": MEMORY_UTILIZATION}
    if get_default_device().type == "cpu":
        options["block_size"] = CPU_BLOCK_SIZE
    return options


def create_engine(python: str, model_name: str, dtype: str) -> VllmModel:
    """Return a baseline vLLM engine that runs in the environment of the interpreter `python`."""
    os.environ[VLLM_PYTHON_ENV_VAR] = python
    return VllmModel(model_name, dtype, None, **get_engine_options())


@contextmanager
def start_peers(
    python: str, checkpoint: Checkpoint
) -> Iterator[dict[str, Callable[[list[JudgeInput]], str]]]:
    """Run a vLLM server and the peer client for the duration of the block.

    Args:
        python: The interpreter of an environment with vllm, autochecklist and rubric.
        checkpoint: The model to serve.

    Yields:
        For each of `PEER_NAMES`, a function that scores judge inputs and returns a summary of the failures.
    """
    port = _find_free_port()
    url = f"http://{HOST}:{port}"
    client_command = [python, "-P", str(CLIENT_SCRIPT), f"{url}/v1", checkpoint.name]
    with (
        subprocess.Popen(
            _build_server_command(python, checkpoint, port), stdout=subprocess.DEVNULL
        ) as server,
        subprocess.Popen(client_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client,
    ):
        try:
            wait_for_server(url)
            yield {peer_name: partial(_call_peer, client, peer_name) for peer_name in PEER_NAMES}
        finally:
            server.terminate()


def _find_free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def _build_server_command(python: str, checkpoint: Checkpoint, port: int) -> list[str]:
    dtype_name = str(checkpoint.dtype).removeprefix("torch.")
    structured_outputs_config = json.dumps({"backend": "guidance", "disable_any_whitespace": True})
    return [
        python,
        "-m",
        "vllm.entrypoints.openai.api_server",
        f"--model={checkpoint.name}",
        f"--host={HOST}",
        f"--port={port}",
        f"--dtype={dtype_name}",
        "--max-model-len=8192",
        *(f"--{name.replace('_', '-')}={value}" for name, value in get_engine_options().items()),
        f"--structured-outputs-config={structured_outputs_config}",
        "--enable-prefix-caching",
    ]


def _call_peer(client: subprocess.Popen[str], peer_name: str, judge_inputs: list[JudgeInput]) -> str:
    assert client.stdin is not None
    assert client.stdout is not None
    request = [peer_name, [judge_input.to_dict() for judge_input in judge_inputs]]
    print(json.dumps(request), file=client.stdin, flush=True)
    return str(json.loads(client.stdout.readline()))
