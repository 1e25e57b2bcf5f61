"""The backends and models that the `gpu` preset selects, on simulated GPUs. No engine is started."""

import pytest

from alignment.commands import grpo
from alignment.commands.dpo import DPOOptions
from alignment.config.parser import parse_command
from alignment.config.presets import MIN_GPU_PRESET_BYTES, load_command_defaults
from reward.models.backends.vllm_model import VLLM_PYTHON_ENV_VAR
from tests.model_configs import save_qwen3_8b_config
from tests.model_families import create_tokenizer

GB = 10**9
MODULES_WITH_GPU_MEMORY = ("config.parser", "config.generation_backend", "training.trainer_vllm")
# The published parameter counts, in billions.
EXPERT_SIZES = {"8B": 8.0, "4B": 4.0, "3B": 3.2, "1B": 1.2}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("qwen3-8b")
    create_tokenizer("qwen3", "<|im_end|>").save_pretrained(directory)
    return save_qwen3_8b_config(directory)


@pytest.fixture
def flags(model_path):
    return ["--preset=gpu", f"--model_name_or_path={model_path}", f"--judge={model_path}", "--dtype=bfloat16"]


@pytest.fixture
def simulate_host(monkeypatch):
    def simulate(gpu_bytes, has_vllm=True):
        for module in MODULES_WITH_GPU_MEMORY:
            monkeypatch.setattr(f"alignment.{module}.get_gpu_memory", lambda _: gpu_bytes)
        monkeypatch.delenv(VLLM_PYTHON_ENV_VAR, raising=False)
        for module in ("reward.models.backends.vllm_model", "alignment.training.trainer_vllm"):
            monkeypatch.setattr(f"{module}.find_spec", lambda _: has_vllm or None)

    return simulate


@pytest.mark.parametrize(
    ("gpu_bytes", "has_vllm", "other_flags", "expected_policy", "expected_writer"),
    [
        (85 * GB, True, [], "vllm:{}", "vllm:{}"),
        (42 * GB, True, [], "vllm:{}", "prompted"),
        (85 * GB, False, [], "{}", "prompted"),
        (None, True, [], "{}", "prompted"),
        (85 * GB, True, ["--generation_backend=transformers"], "{}", "prompted"),
        (85 * GB, True, ["--use_dora", "--writer=catalog"], "{}", "catalog"),
        (85 * GB, True, ["--judge=http://127.0.0.1:1/v1"], "vllm:{}", "prompted"),
        (85 * GB, True, ["--max_prompt_tokens=9000"], "vllm:{}?max_model_len=9512", "vllm:{}"),
    ],
)
def test_the_gpu_preset_uses_vllm_where_it_is_installed_and_fits(
    simulate_host, flags, model_path, gpu_bytes, has_vllm, other_flags, expected_policy, expected_writer
):
    simulate_host(gpu_bytes, has_vllm)

    config = parse_command("dpo", DPOOptions, flags + other_flags)

    assert config.options.model.model_name_or_path == expected_policy.format(model_path)
    assert config.options.reward.writer == expected_writer.format(model_path)
    assert config.resolved["model_name_or_path"] == model_path


@pytest.mark.parametrize(
    ("gpu_bytes", "other_flags", "expected"),
    [
        # 16.4 GB of weights, 8.5 GB of KV cache and 2 GB of overhead.
        (85 * GB, [], (True, 0.32, 4608)),
        (85 * GB, ["--vllm_gpu_memory_utilization=0.5"], (True, 0.5, 4608)),
        (51 * GB, ["--use_vllm"], (True, 0.47, 4608)),
        (51 * GB, [], (False, 0.3, None)),
        (85 * GB, ["--use_vllm=false"], (False, 0.3, None)),
        (85 * GB, ["--guided_share=0.5"], (False, 0.3, None)),
    ],
)
def test_grpo_uses_trls_vllm_mode_where_its_engine_fits(
    simulate_host, flags, gpu_bytes, other_flags, expected
):
    simulate_host(gpu_bytes)
    argv = flags + other_flags
    config = grpo._parse_options(argv)

    grpo._configure_trainer_vllm(config, argv, grpo._get_guided_count(config.options))

    args = config.options.training
    assert (args.use_vllm, args.vllm_gpu_memory_utilization, args.vllm_max_model_length) == expected


@pytest.mark.parametrize("gpu_bytes", [MIN_GPU_PRESET_BYTES, 51 * GB, 70 * GB, 85 * GB])
def test_the_experts_of_the_gpu_preset_fit_beside_its_writer(gpu_bytes):
    experts = load_command_defaults("train-fusion", "gpu", gpu_bytes)["experts"]
    parameter_billions = [size for name in experts for label, size in EXPERT_SIZES.items() if label in name]

    assert len(parameter_billions) == 3
    assert 2 * (sum(parameter_billions) + 8.2) * GB + 5 * GB < gpu_bytes
