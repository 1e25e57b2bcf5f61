"""The memory plan of each stage, on the configurations of real models and simulated GPU sizes."""

from dataclasses import replace

import pytest
import torch
from trl import GRPOConfig, ModelConfig

from alignment.config.arguments import RewardArguments
from alignment.training.memory_check import validate_memory, validate_reward_memory
from alignment.training.memory_plan import ModelUse, TrainingSetup, Workload, plan_memory
from alignment.training.workload import describe_model, describe_reward
from reward.errors import InputError
from reward.models.checkpoints import Checkpoint
from reward.models.device import DeviceMemory
from reward.models.memory_budget import get_cache_token_budget, plan_shared_engine
from reward.models.shapes import compute_kv_bytes_per_token, read_model_shape
from tests.model_configs import save_qwen3_8b_config
from tests.model_families import MODEL_FAMILIES, save_family_model

GB = 10**9
QWEN3_8B_PARAMETERS = 8_190_735_360
QWEN3_8B_KV_BYTES = 2 * 36 * 8 * 128 * 2


@pytest.fixture(scope="module")
def qwen3_8b(tmp_path_factory):
    return save_qwen3_8b_config(tmp_path_factory.mktemp("qwen3-8b"))


@pytest.fixture(scope="module")
def shape(qwen3_8b):
    return read_model_shape(Checkpoint(qwen3_8b, "bfloat16"))


@pytest.fixture
def set_gpu_bytes(monkeypatch):
    return lambda size: monkeypatch.setattr("alignment.training.memory_check.get_gpu_memory", lambda _: size)


def test_a_shape_is_read_without_weights(shape):
    assert shape.parameter_count == QWEN3_8B_PARAMETERS
    assert shape.weight_bytes == 2 * QWEN3_8B_PARAMETERS
    assert shape.kv_bytes_per_token == QWEN3_8B_KV_BYTES


@pytest.mark.parametrize("family_name", ["Qwen3.5", "Gemma 4", "gpt-oss", "Llama 4"])
def test_a_shape_matches_the_loaded_model_and_its_cache(family_name, tmp_path):
    checkpoint = Checkpoint(save_family_model(MODEL_FAMILIES[family_name], tmp_path), "float32")
    model = checkpoint.load(checkpoint.generative_class)
    cache = model(input_ids=torch.tensor([[5]]), use_cache=True).past_key_values
    layers = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]

    shape = read_model_shape(checkpoint)

    assert shape.weight_bytes == sum(weight.nbytes for weight in model.parameters())
    assert shape.kv_bytes_per_token == sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)


def test_only_online_training_holds_the_judge_beside_the_policy(shape):
    workload = Workload(reward_models=[ModelUse("judge", shape)], training=TrainingSetup(shape))
    online_workload = replace(workload, training=TrainingSetup(shape, is_online=True))

    assert plan_memory(workload, 80 * GB)[-1].minimum_bytes == 2 * QWEN3_8B_PARAMETERS
    assert plan_memory(online_workload, 80 * GB)[-1].minimum_bytes == 4 * QWEN3_8B_PARAMETERS


def test_grpo_is_rejected_if_only_its_policy_fits(qwen3_8b, set_gpu_bytes, tmp_path):
    args = GRPOConfig(str(tmp_path), use_cpu=True, bf16=False)
    policy_options = (Checkpoint(qwen3_8b), args, ModelConfig(qwen3_8b, dtype=None, use_peft=True))
    set_gpu_bytes(24 * GB)

    validate_memory(*policy_options, RewardArguments(judge=qwen3_8b, reward=["http://127.0.0.1:8765"]))
    with pytest.raises(InputError, match=r"Training needs at least 32.8 GB.*judge .* 16.4 GB.*serve"):
        validate_memory(*policy_options, RewardArguments(judge=qwen3_8b))


def test_a_stage_whose_estimate_exceeds_the_gpu_prints_a_warning(qwen3_8b, set_gpu_bytes, capsys):
    set_gpu_bytes(40 * GB)
    validate_reward_memory(RewardArguments(judge=qwen3_8b))
    assert not capsys.readouterr().out

    set_gpu_bytes(17 * GB)
    validate_reward_memory(RewardArguments(judge=qwen3_8b))
    assert "Scoring may run out of memory" in capsys.readouterr().out


def test_a_fusion_holds_all_of_its_experts(monkeypatch):
    monkeypatch.setattr("alignment.training.workload.describe_model", lambda role, name, *_: [(role, name)])
    args = RewardArguments(writer="probe", reward=["tests/fixtures/format_1/fusion"])

    roles = [role for role, _ in describe_reward(args).reward_models]

    assert roles == ["expert", "expert"]


@pytest.mark.parametrize(
    "name", ["http://127.0.0.1:1/v1", "vllm:{}?tensor_parallel_size=2", "vllm:{}?quantization=fp8"]
)
def test_a_model_that_is_not_whole_on_this_gpu_is_not_planned(qwen3_8b, name):
    assert describe_model("judge", name.format(qwen3_8b)) == []


@pytest.mark.parametrize(("free_gb", "expected_cache_bytes"), [(80, 8 * GB), (5, 10_240 * QWEN3_8B_KV_BYTES)])
def test_a_shared_engine_takes_a_tenth_for_its_cache_but_at_least_one_sequence(
    shape, free_gb, expected_cache_bytes
):
    budget = plan_shared_engine(shape, 8192, DeviceMemory(80 * GB, free_gb * GB))
    assert budget.cache_bytes == expected_cache_bytes


@pytest.mark.parametrize(
    ("device_type", "free_gb", "expected_tokens"),
    [("cuda", 60, 203_450), ("cpu", 60, 48_000), ("cpu", 3, 10_172)],
)
def test_the_cache_token_budget_follows_free_memory(
    qwen3_8b, monkeypatch, device_type, free_gb, expected_tokens
):
    memory = DeviceMemory(80 * GB, free_gb * GB)
    monkeypatch.setattr("reward.models.memory_budget.get_device_memory", lambda _: memory)
    config = Checkpoint(qwen3_8b).config

    assert compute_kv_bytes_per_token(config, torch.bfloat16) == QWEN3_8B_KV_BYTES
    assert get_cache_token_budget(config, torch.bfloat16, torch.device(device_type)) == expected_tokens
