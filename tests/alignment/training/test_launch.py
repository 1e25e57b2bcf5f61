"""Training options: those that are rejected at the start, and the files that trackers leave."""

from importlib.util import find_spec

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, TrainingArguments
from trl import ModelConfig, SFTConfig

from alignment.cli import main
from alignment.training.generator_sft import PretokenizedSFTTrainer
from alignment.training.memory_check import validate_memory
from alignment.training.runner import load_initial_policy
from alignment.training.trainer_factory import build_trainer
from reward.errors import InputError
from reward.storage.atomic_io import read_json


def test_tensorboard_events_outlast_the_checkpoints(tiny_dpo_command, tmp_path):
    main([*tiny_dpo_command, "--max_steps=2", "--report_to=tensorboard", f"--output_dir={tmp_path}"])

    [event_directory] = (tmp_path / "tensorboard").iterdir()
    events = EventAccumulator(str(event_directory)).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2]
    assert not list(tmp_path.glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("flag", "package"), [("--report_to=wandb", "wandb"), ("--load_in_4bit", "bitsandbytes")]
)
def test_a_missing_package_is_reported_before_any_work(tiny_dpo_command, tmp_path, flag, package):
    if find_spec(package):
        pytest.skip(f"{package} is installed")

    with pytest.raises(SystemExit, match=f"pip install {package}"):
        main([*tiny_dpo_command, flag, f"--output_dir={tmp_path}"])

    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("other_rewards", [[], ["checklist"]])
def test_a_reward_that_cannot_be_called_is_reported_before_any_checklist(
    tiny_dpo_command, tmp_path, other_rewards
):
    (tmp_path / "custom.py").write_text("def score(completions, solution, **_): ...")
    reward_flags = ["--reward", *other_rewards, f"{tmp_path / 'custom.py'}:score"]

    with pytest.raises(SystemExit, match=r"cannot be called.*solution"):
        main([*tiny_dpo_command, *reward_flags, f"--output_dir={tmp_path / 'run'}"])

    assert not list(tmp_path.glob("run/*.jsonl"))


def test_full_fine_tuning_is_rejected_on_a_gpu_that_fits_only_an_adapter(tiny_model, tmp_path, monkeypatch):
    parameter_count = sum(parameter.numel() for parameter in tiny_model.model.parameters())
    args = SFTConfig(str(tmp_path), use_cpu=True, bf16=False)

    def validate(gpu_bytes, use_peft):
        monkeypatch.setattr("alignment.training.memory_check.get_gpu_memory", lambda _: gpu_bytes)
        validate_memory(tiny_model.checkpoint, args, ModelConfig("", use_peft=use_peft))

    validate(16 * parameter_count, use_peft=False)
    validate(2 * parameter_count, use_peft=True)
    with pytest.raises(InputError, match=r"Training needs at least .* GB on each GPU"):
        validate(16 * parameter_count - 1, use_peft=False)


@pytest.mark.parametrize(("is_zero3", "expected_dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_continued_adapter_has_the_dtype_that_trl_gives_a_new_one(
    create_tiny_model, tmp_path, monkeypatch, is_zero3, expected_dtype
):
    base_model = AutoModelForCausalLM.from_pretrained(create_tiny_model())
    get_peft_model(base_model, LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path)
    monkeypatch.setattr("alignment.training.trainer_factory.is_deepspeed_zero3_enabled", lambda: is_zero3)
    args = SFTConfig(str(tmp_path), use_cpu=True, bf16=False)
    model_args = ModelConfig(str(tmp_path), dtype="bfloat16", use_peft=True)
    rows = [{"input_ids": [5, 2], "labels": [5, 2]}]

    trainer = build_trainer(
        PretokenizedSFTTrainer,
        rows,
        load_initial_policy(model_args),
        args,
        model_args,
        tmp_path / "checkpoints",
    )

    assert {weight.dtype for weight in trainer.model.parameters() if weight.requires_grad} == {expected_dtype}


def test_a_process_that_sees_several_gpus_trains_on_one(tiny_dpo_command, tmp_path, monkeypatch, capsys):
    original_post_init = TrainingArguments.__post_init__

    def report_four_gpus(args):
        original_post_init(args)
        args._n_gpu = 4

    monkeypatch.setattr(TrainingArguments, "__post_init__", report_four_gpus)

    main([*tiny_dpo_command, "--max_steps=1", f"--output_dir={tmp_path}"])

    assert "Training uses 1 of the 4 visible GPUs" in capsys.readouterr().out
    assert read_json(tmp_path / "results.json")["steps"] == 1


@pytest.mark.parametrize("name", ["packing", "assistant_only_loss"])
def test_train_generator_rejects_an_option_that_it_would_ignore(tiny_flags, tmp_path, name):
    with pytest.raises(SystemExit, match=f"Remove --{name}"):
        main(["train-generator", *tiny_flags, f"--{name}", f"--output_dir={tmp_path}"])


def test_shuffle_dataset_reorders_the_generator_rows(create_tiny_model, tmp_path):
    token_ids = [[index, 2] for index in range(3, 23)]
    dataset = Dataset.from_dict({"input_ids": token_ids, "labels": token_ids})
    args = SFTConfig(str(tmp_path), use_cpu=True, bf16=False, shuffle_dataset=True)

    trainer = PretokenizedSFTTrainer(create_tiny_model(), args, dataset)

    shuffled_ids = list(trainer.train_dataset["input_ids"])
    assert shuffled_ids != token_ids
    assert sorted(shuffled_ids) == token_ids
