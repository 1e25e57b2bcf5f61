"""Runs with several processes: DeepSpeed on two CPU ranks, and resumption after SIGKILL."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from safetensors.torch import load_file

from alignment.cli import main
from alignment.config.parser import DEEPSPEED_CONFIG_DIRECTORY
from reward import ChecklistReward
from reward.chat import parse_chat
from reward.models.protocol import GenerationRequest, SamplingParams
from reward.models.transformers_model import TransformersModel
from reward.storage.atomic_io import read_json, read_jsonl

pytestmark = pytest.mark.distributed

RANK_SCRIPT = Path(__file__).with_name("run_rank.py")
KILL_SCRIPT = Path(__file__).with_name("kill_in_each_stage.py")
TRAINING_FLAGS = [
    "--use_cpu=false",
    "--bf16=false",
    "--max_steps=2",
    "--warmup_steps=0",
    "--learning_rate=0.01",
]
SAMPLING_FLAGS = ["--max_new_tokens=6", "--num_samples=2", "--min_margin=0"]
# One group of four completions, which spans both ranks.
GROUP_FLAGS = [
    "--num_generations=4",
    "--per_device_train_batch_size=2",
    "--steps_per_generation=1",
    "--max_completion_length=6",
]


def read_pair_texts(output_directory):
    pairs = read_jsonl(output_directory / "pairs.jsonl")
    return [(pair["prompt"], pair["chosen"], pair["rejected"]) for pair in pairs]


def get_shapes(weights):
    return {name: weight.shape for name, weight in weights.items()}


@pytest.fixture
def launch_two_ranks(find_free_port, tmp_path):
    """A function that runs commands one after another on two ranks, in `tmp_path`."""

    def launch(*commands, rank_count=2, variables=None):
        command_line = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc_per_node={rank_count}",
            "--master_addr=127.0.0.1",
            f"--master_port={find_free_port()}",
            RANK_SCRIPT,
        ]
        for command in commands:
            command_line += [*map(str, command), "--"]
        environment = {
            **os.environ,
            "DS_ACCELERATOR": "cpu",
            "OMP_NUM_THREADS": "1",
            "TORCHDYNAMO_DISABLE": "1",
            **(variables or {}),
        }
        return subprocess.run(
            command_line, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
        )

    return launch


@pytest.mark.parametrize(
    ("deepspeed_config", "run_names"),
    [
        ("zero2", ["dpo.full", "grpo.lora"]),
        ("zero3", ["dpo.full", "dpo.lora", "grpo.lora", "train-generator.lora"]),
    ],
    ids=["zero2", "zero3"],
)
def test_two_ranks_train_under_zero_with_an_in_process_judge(
    launch_two_ranks,
    cached_run_flags,
    create_tiny_model,
    small_catalog,
    small_judge,
    tmp_path,
    deepspeed_config,
    run_names,
):
    common_flags = [*cached_run_flags[:-1], *TRAINING_FLAGS, f"--deepspeed={deepspeed_config}"]
    flags_by_command = {
        "dpo": [*SAMPLING_FLAGS, "--held_out=2", "--eval_samples=1", "--save_steps=1"],
        "grpo": [*GROUP_FLAGS, "--held_out=1", "--eval_samples=1", "--beta=0.1"],
        "train-generator": [f"--teacher={small_catalog}", "--negative_users=0", "--test_users=0"],
    }
    commands = []
    for run_name in run_names:
        command, method = run_name.split(".")
        run_flags = [f"--use_peft={method == 'lora'}", f"--output_dir={run_name}"]
        commands.append([command, *common_flags, *flags_by_command[command], *run_flags])

    process = launch_two_ranks(*commands)

    assert process.returncode == 0, process.stderr[-6000:]
    base_weights = load_file(Path(create_tiny_model(), "model.safetensors"))
    for run_name in run_names:
        [weights_path] = (tmp_path / run_name / "model").glob("*.safetensors")
        weights = load_file(weights_path)
        if run_name.endswith("lora"):
            assert all(weight.dim() == 2 for weight in weights.values())
            assert all(weight.any() for weight in weights.values())
        else:
            assert get_shapes(weights) == get_shapes(base_weights)
            assert not weights["lm_head.weight"].equal(base_weights["lm_head.weight"])
        policy = TransformersModel(tmp_path / run_name)
        [[completion]] = policy.generate([GenerationRequest(parse_chat("Hi"))], SamplingParams(2))
        assert completion.text

    rank_0_call = read_jsonl(tmp_path / "calls-0.jsonl")[0]
    rank_1_call = read_jsonl(tmp_path / "calls-1.jsonl")[0]
    group = {name: values + rank_1_call["rows"][name] for name, values in rank_0_call["rows"].items()}
    expected_rewards = ChecklistReward(small_judge, quality_floor=False)(**group)
    assert len(group["checklist"]) == 4
    assert len({json.dumps(checklist) for checklist in group["checklist"]}) == 1
    assert rank_0_call["rewards"] + rank_1_call["rewards"] == pytest.approx(expected_rewards, abs=0.03)


def test_a_training_resumes_from_its_weights_on_another_number_of_ranks(
    launch_two_ranks, tiny_dpo_command, tiny_grpo_command, tmp_path
):
    flags = ["--use_cpu=false", "--learning_rate=0.01", "--save_steps=2", "--num_train_epochs=3"]
    commands = {
        "offload": [*tiny_dpo_command, "--deepspeed=zero3_offload", "--use_peft=false"],
        "rounds": [*tiny_dpo_command, "--deepspeed=zero3", "--rounds=2"],
        "zero1": [*tiny_dpo_command, "--deepspeed=zero1"],
        "grpo": [*tiny_grpo_command, "--deepspeed=zero3", "--use_peft=false", "--max_steps=3", "--beta=0.1"],
    }
    commands = {name: [*command, *flags, f"--output_dir={name}"] for name, command in commands.items()}

    process = launch_two_ranks(*commands.values(), rank_count=1, variables={"INTERRUPT_AT_CHECKPOINT": "1"})
    assert process.returncode == 0, process.stderr[-6000:]
    initial_logs = {}
    for name in commands:
        [state_path] = (tmp_path / name).glob("checkpoints/*/1-ranks/checkpoint-2/trainer_state.json")
        initial_logs[name] = read_json(state_path)["log_history"]
    process = launch_two_ranks(*commands.values())
    assert process.returncode == 0, process.stderr[-6000:]

    for name in commands:
        model_directory = tmp_path / name / ("rounds/1" if name == "rounds" else "model")
        record = read_json(model_directory / "training.json")
        resumed_entry = record["log"][2]
        completed_steps = 2 if name == "grpo" else 1  # With two ranks, a step covers twice the rows.
        assert record["log"][:2] == initial_logs[name]
        assert resumed_entry["step"] == completed_steps + 1
        assert resumed_entry["learning_rate"] == pytest.approx(0.01 * (1 - completed_steps / record["steps"]))
        # Both are zero if the policy, or its reference, is not the one that was interrupted.
        assert abs(resumed_entry["kl" if name == "grpo" else "rewards/chosen"]) > 1e-5
        assert not list((tmp_path / name).glob("checkpoints/*"))
    assert read_json(tmp_path / "rounds/model/training.json")["world_size"] == 2


def test_two_ranks_divide_the_work_and_match_a_single_process(
    launch_two_ranks, cached_run_flags, create_tiny_expert, tmp_path
):
    label_command = ["label", *cached_run_flags[:-1], *SAMPLING_FLAGS, "--num_samples=3"]
    fusion_command = [
        "train-fusion",
        "--preset=cpu",
        f"--experts={create_tiny_expert()}",
        "--readouts=1/last",
        "--dropouts=0",
        "--seeds=1",
    ]
    single_process_cache = shutil.copytree(tmp_path / "cache", tmp_path / "single-cache")

    process = launch_two_ranks(
        [*label_command, "--output_dir=distributed"], [*fusion_command, "--output_dir=fusion"]
    )
    assert process.returncode == 0, process.stderr[-6000:]
    main([*label_command, f"--cache={single_process_cache}", f"--output_dir={tmp_path / 'single'}"])

    assert read_jsonl(tmp_path / "distributed/pairs.jsonl") == read_jsonl(tmp_path / "single/pairs.jsonl")
    cache_keys = next((tmp_path / "fusion").rglob("score-and-cut.keys")).read_text().split()
    assert len(cache_keys) == len(set(cache_keys))


def test_a_failing_rank_ends_the_run_with_its_error(launch_two_ranks, cached_run_flags, tmp_path):
    (tmp_path / "failing_reward.py").write_text(
        "import os\n"
        "def fail_on_rank_1(prompts, **_):\n"
        "    return [index / (1 - int(os.environ['RANK'])) for index in range(len(prompts))]\n"
    )
    flags = ["--deepspeed=zero1", "--held_out=2", "--reward=failing_reward.py:fail_on_rank_1"]

    process = launch_two_ranks(["dpo", *cached_run_flags, *SAMPLING_FLAGS, *TRAINING_FLAGS, *flags])

    assert process.returncode != 0
    assert "ZeroDivisionError" in process.stderr


def test_a_run_killed_in_each_stage_resumes_to_the_same_result(completed_dpo_run, tmp_path):
    run_directory, _ = completed_dpo_run
    command = [
        "dpo",
        f"--config={run_directory / 'config.yaml'}",
        "--save_steps=2",
        f"--output_dir={tmp_path}",
    ]

    process = subprocess.run(
        [sys.executable, KILL_SCRIPT, *command], capture_output=True, text=True, timeout=400
    )
    assert process.stdout.count("status -9") == 4, process.stderr[-3000:]
    assert list(tmp_path.glob("checkpoints/*/*/checkpoint-2"))
    main(command)

    assert read_pair_texts(tmp_path) == read_pair_texts(run_directory)
    assert read_json(tmp_path / "results.json")["steps"] == 4


def test_the_deepspeed_configs_are_valid():
    stages = {}
    for path in DEEPSPEED_CONFIG_DIRECTORY.glob("*.json"):
        zero_config = read_json(path)["zero_optimization"]
        explicit_options = {name: value for name, value in zero_config.items() if value != "auto"}
        stages[path.stem] = DeepSpeedZeroConfig(**explicit_options).stage

    assert stages == {"zero1": 1, "zero2": 2, "zero3": 3, "zero3_offload": 3}


def test_the_accelerate_configs_are_valid():
    configs = [load_config_from_file(str(path)) for path in DEEPSPEED_CONFIG_DIRECTORY.glob("*.yaml")]

    assert sorted(config.num_processes for config in configs) == [8, 64]


def test_the_slurm_script_has_valid_syntax():
    process = subprocess.run(["bash", "-n", DEEPSPEED_CONFIG_DIRECTORY / "slurm.sbatch"])

    assert process.returncode == 0
