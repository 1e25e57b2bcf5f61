"""`check`'s estimate, against values that are calculated by hand and against a real run's tokens."""

import random
from dataclasses import replace
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from alignment.cli import main
from alignment.commands import check
from alignment.estimate.data_sample import MAX_GROUPS, DataSample
from alignment.estimate.hardware import GPU_SPECIFICATIONS, Hardware, measure_device
from alignment.estimate.launch_options import EstimateArguments, parse_launch_options
from alignment.estimate.models import ModelCost, ModelReader, SizeSource
from alignment.estimate.operations import Operation
from reward.data import Preference
from reward.models.shapes import ModelShape
from reward.storage.atomic_io import read_json
from tests.model_families import MODEL_FAMILIES, save_family_model

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "format_1"
TINY_FLAGS = [
    "--preset=cpu",
    "--quality_floor=false",
    f"--data={FIXTURE_DIRECTORY / 'votes.jsonl'}",
    f"--judge={FIXTURE_DIRECTORY / 'models/judge'}",
    f"--writer={FIXTURE_DIRECTORY / 'catalog.yaml'}",
    f"--model_name_or_path={FIXTURE_DIRECTORY / 'models/policy'}",
]
# A local path that does not exist, so that only the size in the name is known.
LARGE_FLAGS = [*TINY_FLAGS, "--model_name_or_path=/absent/policy-32B", "--gpu=h100"]


@pytest.fixture
def estimate(tmp_path):
    """A function that runs `check` and returns its estimate."""
    return lambda *flags: check.run([*flags, f"--output_dir={tmp_path / 'check'}"])["estimate"]


def test_time_is_arithmetic_plus_reading_plus_layer_calls():
    shape = ModelShape("model", 0, 0, kv_bytes_per_token=10, layer_count=2, hidden_size=5, vocab_size=20)
    model = ModelCost(shape, SizeSource.CONFIG, layer_parameters=1000, active_parameters=500)
    cpu = Hardware("", flops=100, bytes_per_second=10, layer_seconds=7, parameter_bytes=4, gpu_bytes=None)
    decoding = Operation(model, tokens=6, context_tokens=3, logit_tokens=6, decoding_steps=2)
    arithmetic_seconds = 6 * (2 * 500 + 4 * 3 * 2 * 5 + 2 * 100) / 100
    reading_seconds = (2 * 1100 * 4 + 6 * 3 * 20) / 10

    assert replace(decoding, decoding_steps=0).compute_seconds(cpu) == pytest.approx(arithmetic_seconds)
    assert decoding.compute_seconds(cpu) == pytest.approx(arithmetic_seconds + reading_seconds + 2 * 2 * 7)
    gpu = replace(cpu, gpu_bytes=1)
    assert decoding.compute_seconds(gpu) == pytest.approx(arithmetic_seconds + reading_seconds)


def test_a_token_uses_only_its_own_experts(tmp_path):
    path = save_family_model(MODEL_FAMILIES["Qwen3-MoE"], tmp_path)
    layers = AutoModelForCausalLM.from_pretrained(path).model.layers
    expert_parameters = sum(item.numel() for name, item in layers.named_parameters() if ".experts." in name)

    model = ModelReader().read_model(path)

    assert model.layer_parameters - model.active_parameters == expert_parameters / 2


def test_the_sample_is_bounded_has_whole_prompts_and_ignores_the_order():
    votes = []
    for index in range(4 * MAX_GROUPS):
        prompt = [{"role": "user", "content": f"Question {index}"}]
        votes += [Preference(user_id, prompt, "a", "b") for user_id in ("first", "second")]
    shuffled_votes = random.Random(0).sample(votes, len(votes))
    samples = [DataSample(), DataSample()]

    assert list(samples[0].sample_items(votes)) == votes
    assert list(samples[1].sample_items(shuffled_votes)) == shuffled_votes

    prompts, shuffled_prompts = ({str(group.prompt) for group in item.prompt_groups} for item in samples)
    assert len(prompts) == MAX_GROUPS
    assert prompts == shuffled_prompts
    assert all(group.user_ids == {"first", "second"} for group in samples[1].prompt_groups)
    assert all(group.responses["a"] == {"first", "second"} for group in samples[1].prompt_groups)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("dpo", "--max_new_tokens=16 --min_margin=0 --held_out=1 --rounds=2 --guided_share=0 --bf16=false"),
        ("best-of-n", "--max_new_tokens=16 --num_samples=4"),
    ],
)
def test_the_tokens_are_within_30_percent_of_a_run(command, flags, estimate, tmp_path):
    main([command, *TINY_FLAGS, *flags.split(), f"--output_dir={tmp_path / 'run'}"])
    usage = read_json(tmp_path / "run/results.json")["usage"]

    stages = estimate(f"--command={command}", *TINY_FLAGS, *flags.split())["stages"]

    assert list(stages) == list(usage)
    assert stages["total"]["tokens"] == pytest.approx(usage["total"]["tokens"], rel=0.3)
    assert usage["total"]["tokens"] == sum(item["tokens"] for name, item in usage.items() if name != "total")


@pytest.mark.parametrize(
    "flags",
    [
        "--command=label --pair_sources samples refined votes",
        "--command=refine --judge=http://127.0.0.1:9/v1 --judge_kind=one-call --writer=prompted",
        "--command=grpo --algorithm=rloo --judge=/absent/judge-8B --writer=prompted --held_out=1",
        "--max_prompt_tokens=1 --split=user --gpu=b200",
    ],
)
def test_no_weights_are_loaded_and_the_stages_add_up(flags, estimate, monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", None)

    stages = estimate(*LARGE_FLAGS, *flags.split())["stages"]

    total = stages.pop("total")
    assert total["tokens"] == sum(stage["tokens"] for stage in stages.values()) > 0
    assert total["seconds"] == pytest.approx(sum(stage["seconds"] for stage in stages.values()), abs=0.1)


def test_more_gpus_divide_the_time_and_zero3_the_memory(estimate):
    flags = [*LARGE_FLAGS, "--use_peft=false", "--num_train_epochs=10000", "--deepspeed=zero3"]

    one_gpu = estimate(*flags)
    many_gpus = estimate(*flags, "--num_gpus=8")

    one_training, many_training = one_gpu["stages"]["training"], many_gpus["stages"]["training"]
    assert many_training["tokens"] == one_training["tokens"]
    assert many_training["seconds"] == pytest.approx(one_training["seconds"] / 8, rel=0.1)
    # 14 bytes for each of 32 billion parameters, divided among the GPUs, and a few GB besides.
    assert 56 < many_training["gpu_gigabytes"] < 62
    assert one_gpu["warnings"][0].startswith("Training cannot fit in 80 GB")
    assert not many_gpus["warnings"]
    assert "size is read from its name" in one_gpu["basis"][-1]


def test_a_config_file_keeps_its_output_directory_for_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("recipe.yaml").write_text("output_dir: planned\nnum_generations: 8\nper_device_train_batch_size: 1")
    flags = ["--command=grpo", "--config=recipe.yaml", "--steps_per_generation=1", *LARGE_FLAGS]

    results = check.run([*flags, "--num_gpus=8", "--report_to=tensorboard"])

    assert not Path("planned").exists()
    assert not Path("runs/check/tensorboard").exists()
    repeated_results = check.run(["--config=runs/check/config.yaml"])
    assert repeated_results["estimate"]["stages"]["training"] == results["estimate"]["stages"]["training"]


@pytest.mark.parametrize(
    ("flags", "expected_judge"),
    [
        (["--gpu=h100"], "Qwen/Qwen3-8B"),
        (["--gpu=a100-40gb"], "Qwen/Qwen3-4B"),
        (["--gpu=a100-40gb", "--judge=mine"], "mine"),
    ],
)
def test_the_preset_follows_the_size_of_the_planned_gpu(flags, expected_judge):
    config = parse_launch_options(["--command=grpo", "--preset=gpu", *flags])

    assert config.options.reward.judge == expected_judge


def test_every_gpu_choice_has_a_specification():
    choices, _ = get_args(get_type_hints(EstimateArguments)["gpu"])

    assert list(get_args(choices)) == list(GPU_SPECIFICATIONS)


def test_measuring_the_device_leaves_the_random_state_alone():
    state = torch.get_rng_state()

    hardware = measure_device(torch.device("cpu"))

    assert torch.equal(torch.get_rng_state(), state)
    assert hardware.gpu_bytes is None
