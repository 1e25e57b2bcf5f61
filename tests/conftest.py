import json
import socket
import subprocess
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import httpx
import pytest
import torch
import trl
from hypothesis import settings
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
)

from alignment import sample
from reward.checklist.judges import EntailmentJudge, LabelJudge
from reward.models.transformers_model import TransformersModel
from tests.small_judge import train_small_judge

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NLI_MODEL = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SERVER_TIMEOUT_SECONDS = 300
TINY_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,  # large enough that a wrong mask changes the scores
}
MIXED_ATTENTION = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": TINY_CONFIG,
    "mistral": {**TINY_CONFIG, "sliding_window": 24},
    "qwen2": {**TINY_CONFIG, **MIXED_ATTENTION, "use_sliding_window": True},
    "qwen3": TINY_CONFIG,
    "gemma3_text": {**TINY_CONFIG, **MIXED_ATTENTION},
    "gemma2": {**TINY_CONFIG, **MIXED_ATTENTION},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 2048},
    "lfm2": {**TINY_CONFIG, "layer_types": ["conv", "full_attention"]},
}


@pytest.fixture(scope="session")
def create_tiny_model(tmp_path_factory):
    """A factory that saves a random-weight causal LM and returns its directory."""

    @cache
    def save_model(architecture="llama"):
        directory = tmp_path_factory.mktemp(architecture)
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
        if architecture == "qwen3":  # With its real chat template.
            tokenizer.add_tokens(["<think>", "</think>"])
            tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
        token_ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
        config = AutoConfig.for_model(
            architecture, vocab_size=len(tokenizer), **token_ids, **ARCHITECTURES[architecture]
        )
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        return str(directory)

    return save_model


@pytest.fixture(scope="session")
def create_tiny_expert(tmp_path_factory):
    """A factory that saves a random-weight reward model and returns its directory."""

    @cache
    def save_expert(architecture="llama", pad=2, side="right", labels=1):
        directory = tmp_path_factory.mktemp(f"{architecture}-expert")
        is_encoder = architecture in ("bert", "albert")
        tokenizer = AutoTokenizer.from_pretrained(CROSS_ENCODER if is_encoder else SMOLLM, padding_side=side)
        if not is_encoder:  # As in Llama 3, the chat ends with the token that is also the padding token.
            turn = "<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>"
            tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}"
        options = {**ARCHITECTURES.get(architecture, TINY_CONFIG), "pad_token_id": 0 if is_encoder else pad}
        if "layer_types" not in options:
            options["num_hidden_layers"] = 4
        config = AutoConfig.for_model(architecture, vocab_size=len(tokenizer), num_labels=labels, **options)
        torch.manual_seed(0)
        AutoModelForSequenceClassification.from_config(config).save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        return str(directory)

    return save_expert


@pytest.fixture
def kernel_requests(monkeypatch):
    """The `use_kernels` value of each loaded model: whether it would download Hub kernels on a GPU."""
    requests = []

    def record_request(model, use_kernels, *args):
        requests.append(use_kernels)

    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", record_request)
    return requests


@pytest.fixture(scope="session")
def find_free_port():
    """A function that returns an unused loopback port."""

    def find_port():
        with socket.create_server(("127.0.0.1", 0)) as server_socket:
            return server_socket.getsockname()[1]

    return find_port


@pytest.fixture(scope="session")
def start_server():
    """A function that starts a server on a loopback port, and returns its process once /health responds."""
    processes = []

    def start_process(command, port):
        process = subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL)
        processes.append(process)
        deadline = time.monotonic() + SERVER_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            assert process.poll() is None, f"{command[0]} exited with status {process.returncode}"
            with suppress(httpx.TransportError):
                if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                    return process
            time.sleep(0.1)
        raise TimeoutError(f"{command[0]} did not respond on port {port} in {SERVER_TIMEOUT_SECONDS} s")

    yield start_process
    for process in processes:
        process.kill()


@pytest.fixture(scope="session")
def tiny_model(create_tiny_model):
    return TransformersModel(create_tiny_model(), "float32")


@pytest.fixture
def tiny_judge(tiny_model):
    return LabelJudge(tiny_model, min_label_mass=0)


@pytest.fixture(scope="session")
def smollm():
    return TransformersModel(SMOLLM, "float32")


@pytest.fixture(scope="session")
def nli_judge():
    return EntailmentJudge(NLI_MODEL)


@pytest.fixture(scope="session")
def small_judge(tmp_path_factory):
    """The directory of a tiny NLI model that judges the criteria of `small_catalog`."""
    directory = tmp_path_factory.mktemp("small-judge")
    train_small_judge(directory)
    return str(directory)


@pytest.fixture
def votes():
    return [json.loads(line) for line in Path(sample.VOTES).read_text().splitlines()]


@pytest.fixture
def write_jsonl_file(tmp_path):
    """A function that writes rows to a temporary JSONL file and returns its path."""

    def write_rows(rows, name="rows.jsonl"):
        path = tmp_path / name
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    return write_rows


@pytest.fixture(scope="session")
def small_catalog(tmp_path_factory):
    path = tmp_path_factory.mktemp("catalog") / "catalog.yaml"
    path.write_text(
        "- {criterion: The response lists several numbered points., trait: numbered lists}\n"
        "- {criterion: The response asks the user a follow-up question., trait: follow-up questions}\n"
        "- {criterion: The response is enthusiastic., trait: warm enthusiasm}\n"
    )
    return str(path)
