"""What `VllmModel` sends to its engine. A recorder replaces the engine's process."""

import json
from unittest.mock import Mock

import llguidance.hf
import pytest
import torch
from llguidance import LLMatcher

from reward import ChecklistReward
from reward.chat import parse_chat
from reward.errors import InputError
from reward.models.backends.vllm_model import VLLM_PYTHON_ENV_VAR
from reward.models.backends.vllm_process import VllmOutput
from reward.models.device import DeviceMemory
from reward.models.loading import load_model
from reward.models.memory import ModelMemoryManager
from reward.models.protocol import GenerationRequest, SamplingParams

GB = 10**9


@pytest.fixture
def process_class(monkeypatch):
    process_class = Mock()
    process_class.return_value.generate.return_value = [[VllmOutput([], True, {})]]
    monkeypatch.setenv(VLLM_PYTHON_ENV_VAR, "python")
    monkeypatch.setattr("reward.models.backends.vllm_model.VllmProcess", process_class)
    monkeypatch.setattr(
        "reward.models.memory_budget.get_device_memory", lambda _: DeviceMemory(80 * GB, 61 * GB)
    )
    return process_class


@pytest.fixture
def start_engine(process_class):
    def start(model):
        model.checkpoint.device = torch.device("cuda", 0)
        assert model.model is process_class.return_value
        return process_class.call_args.kwargs["engine_kwargs"]

    return start


def test_an_engine_takes_all_free_memory_only_while_it_is_alone(tiny_model, start_engine):
    model = load_model(f"vllm:{tiny_model.name}")
    with ModelMemoryManager() as memory:
        memory.activate(model)
        alone_kwargs = start_engine(model)
    shared_kwargs = start_engine(model)

    assert alone_kwargs["gpu_memory_utilization"] == 0.75
    assert "kv_cache_memory_bytes" not in alone_kwargs
    assert shared_kwargs["gpu_memory_utilization"] < 0.15
    assert 0 < shared_kwargs["kv_cache_memory_bytes"] <= 8 * GB


def test_the_options_of_a_name_reach_the_engine(tiny_model, start_engine):
    options = "dtype=bfloat16&gpu_memory_utilization=0.4&hf_overrides={rope_theta: 5}"

    kwargs = start_engine(load_model(f"vllm:{tiny_model.name}?{options}", "float32"))

    assert kwargs["dtype"] == "bfloat16"
    assert kwargs["gpu_memory_utilization"] == 0.4
    assert "kv_cache_memory_bytes" not in kwargs
    assert kwargs["hf_overrides"] == {"head_dtype": "float32", "rope_theta": 5}


@pytest.mark.parametrize(
    "query", ["max_model_len=auto", "enforce_eager", "tensor_parallel_size={", "dtype=x"]
)
def test_an_invalid_option_is_named_before_the_engine_starts(tiny_model, process_class, query):
    with pytest.raises(InputError, match=query.partition("=")[0]):
        load_model(f"vllm:{tiny_model.name}?{query}")


def test_a_judge_and_a_writer_with_one_name_share_an_engine(tiny_model, process_class):
    name = f"vllm:{tiny_model.name}?max_model_len=512"

    reward = ChecklistReward(name, writer=name, quality_floor=False, open_criteria=False)

    assert reward.writer.model is reward.judge.model


def test_the_engines_grammar_has_the_spelling_that_a_generator_is_trained_on(tiny_model, process_class):
    value = {"a": [1, 2], "b": True}
    request = GenerationRequest(parse_chat("Hi"), schema={"type": "object"})
    load_model(f"vllm:{tiny_model.name}").generate([request], SamplingParams(8))
    [engine_request] = process_class.return_value.generate.call_args.args[0]
    # vLLM's guidance backend compiles a schema in this way.
    schema = engine_request.sampling_kwargs["schema"]
    grammar = LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_flexible": True})
    tokenizer = llguidance.hf.from_tokenizer(tiny_model.template.tokenizer)

    def is_accepted(text):
        return LLMatcher(tokenizer, grammar, log_level=0).consume_tokens(tokenizer.tokenize_str(text))

    assert is_accepted(json.dumps(value))
    assert not is_accepted(json.dumps(value, separators=(",", ":")))
