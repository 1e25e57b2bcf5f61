from datetime import UTC, datetime
from statistics import fmean

import pytest
from datasets import Dataset
from safetensors.torch import load_file

from alignment.cli import main
from alignment.training.grpo import PersonalGRPOTrainer
from reward.checklist.writers import CatalogWriter
from reward.storage.atomic_io import read_json, read_jsonl

GRPO_FLAGS = [
    "--held_out=2",
    "--max_completion_length=6",
    "--num_generations=2",
    "--per_device_train_batch_size=4",
    "--eval_samples=1",
]
BREVITY_REWARD_SOURCE = """
def score_brevity(completions, **_):
    return [-len(completion[0]["content"]) for completion in completions]
"""
YEAR_REWARD_SOURCE = """
def score_year(created, reward, **_):
    return [time.year + value for time, value in zip(created, reward)]
"""


def compute_win_rate(rows, policy_name, reward_name):
    """Compute the win rate against "base" from `held_out.jsonl` rows with one completion per policy."""
    wins = []
    for row in rows:
        [completion] = row["answers"][policy_name]["own"]
        [base_completion] = row["answers"]["base"]["own"]
        reward = completion["rewards"][reward_name]
        base_reward = base_completion["rewards"][reward_name]
        wins.append(0.5 if reward == base_reward else float(reward > base_reward))
    return fmean(wins)


def test_best_of_n_saves_all_candidates_and_the_reward_curve(cached_run_flags, tmp_path):
    main(["best-of-n", *cached_run_flags, "--num_samples=3", "--max_new_tokens=6"])

    rows = read_jsonl(tmp_path / "run/responses.jsonl")
    assert len(rows) == 12
    for row in rows:
        assert row["checklist"]
        assert len(row["candidates"]) == 3
    curve = read_json(tmp_path / "run/results.json")["curve"]
    assert curve[0]["value"] < curve[2]["value"]
    assert curve[2]["value"] == pytest.approx(fmean(row["reward"] for row in rows))
    assert "Reward against N" in (tmp_path / "run/report.html").read_text()


def test_refine_never_lowers_the_reward_of_a_draft(cached_run_flags, tmp_path):
    main(["refine", *cached_run_flags, "--max_new_tokens=6"])

    for row in read_jsonl(tmp_path / "run/responses.jsonl"):
        assert row["reward"] >= row["draft"]["reward"]
    assert read_json(tmp_path / "run/results.json")["rewards"]["gain"]["value"] > 0


@pytest.mark.parametrize("algorithm", ["grpo", "rloo"])
def test_online_training_updates_the_policy_and_logs_reward_metrics(cached_run_flags, tmp_path, algorithm):
    main(["grpo", *cached_run_flags, *GRPO_FLAGS, f"--algorithm={algorithm}", "--max_steps=2"])

    weights = load_file(tmp_path / "run/model/adapter_model.safetensors")
    assert any(weight.any() for name, weight in weights.items() if "lora_B" in name)
    first_log_entry = read_json(tmp_path / "run/model/training.json")["log"][0]
    assert first_log_entry["rewards/checklist/failure_rate"] == 0
    assert 0 < first_log_entry["rewards/checklist/essential"] < 1
    assert first_log_entry["group_spread"] > 0
    assert "trained" in read_json(tmp_path / "run/results.json")["policies"]


def test_grpo_writes_checklists_before_training_and_resumes_from_a_checkpoint(
    cached_run_flags, monkeypatch, tmp_path
):
    original_training_step = PersonalGRPOTrainer.training_step
    original_write = CatalogWriter.write
    write_calls = []
    global_steps = []
    write_counts_by_step = []

    def record_write(writer, *args, **kwargs):
        write_calls.append(args)
        return original_write(writer, *args, **kwargs)

    def interrupt_second_step(trainer, *args, **kwargs):
        global_steps.append(trainer.state.global_step)
        if len(global_steps) == 2:
            raise KeyboardInterrupt
        initial_write_count = len(write_calls)
        loss = original_training_step(trainer, *args, **kwargs)
        write_counts_by_step.append(len(write_calls) - initial_write_count)
        return loss

    monkeypatch.setattr(CatalogWriter, "write", record_write)
    monkeypatch.setattr(PersonalGRPOTrainer, "training_step", interrupt_second_step)
    argv = ["grpo", *cached_run_flags, *GRPO_FLAGS, "--max_steps=2", "--save_steps=1"]

    with pytest.raises(SystemExit) as exit_info:
        main(argv)
    assert exit_info.value.code == 130  # 128 + SIGINT
    assert write_calls  # the patch records the calls made before training
    assert not (tmp_path / "run/results.json").exists()

    main(argv)
    assert global_steps == [0, 1, 1]  # only the interrupted step is repeated
    assert write_counts_by_step == [0, 0]
    assert read_json(tmp_path / "run/results.json")["steps"] == 2


def test_eval_policy_compares_all_policy_types_under_two_rewards_and_enforces_gates(
    cached_run_flags, completed_dpo_run, write_jsonl_file, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("alignment.commands.eval_policy.check_held_out_size", lambda *_: None)
    dpo_directory = completed_dpo_run[0]
    reference_rows = [
        {"user_id": row["user_id"], "prompt": row["prompt"], "response": row["references"][0]}
        for row in read_jsonl(dpo_directory / "held_out.jsonl")
    ]
    references_path = write_jsonl_file(reference_rows)
    (tmp_path / "team.yaml").write_text("- The response is polite.")
    (tmp_path / "brevity.py").write_text(BREVITY_REWARD_SOURCE)
    brevity_reward = f"{tmp_path}/brevity.py:score_brevity"
    argv = [
        "eval-policy",
        *cached_run_flags,
        "--held_out=2",
        "--max_new_tokens=6",
        "--eval_samples=1",
        "--rewrites=1",
        f"--team_criteria={tmp_path}/team.yaml",
        *("--policies", f"dpo={dpo_directory}", "best-of-2", "refined", f"references={references_path}"),
        *("--eval_rewards", "checklist", brevity_reward),
        "--min_win_rate=0.4",
    ]

    with pytest.raises(SystemExit) as exit_info:
        main(argv)

    assert exit_info.value.code == 3
    results = read_json(tmp_path / "run/results.json")
    rows = read_jsonl(tmp_path / "run/held_out.jsonl")
    expected_failures = []
    for policy_name in ("dpo", "best-of-2", "refined", "references"):
        for reward_name in ("checklist", brevity_reward):
            win_rate = compute_win_rate(rows, policy_name, reward_name)
            comparison = results["policies"][policy_name]["measures"][reward_name]["against_base"]
            assert comparison["win_rate"]["value"] == pytest.approx(win_rate)
            expected_failures.append(
                f"{policy_name}: its win rate by {reward_name} is {win_rate:.3f}, "
                "but a gate needs at least 6 distinct prompts, got 2."
            )
    assert results["failed_gates"] == expected_failures
    # Every reference is longer than a completion of 6 tokens.
    assert compute_win_rate(rows, "references", brevity_reward) == 0

    references_summary = results["policies"]["references"]
    assert references_summary["rouge_l"] == 1
    assert references_summary["measures"][brevity_reward]["against_swapped"] is None
    dpo_summary = results["policies"]["dpo"]
    assert dpo_summary["rouge_l"] < 1
    assert dpo_summary["measures"]["checklist"]["against_swapped"]["rows"] == 4
    assert dpo_summary["measures"]["checklist"]["without_profile"]["rows"] == 4
    assert dpo_summary["team_criteria"]["against_base"]["rows"] == 4

    optimized_policies = results["optimised_the_same_reward"]
    assert optimized_policies == {"checklist": ["dpo", "best-of-2", "refined"], brevity_reward: []}
    stdout = capsys.readouterr().out
    assert "same reward, whose blind spots the table cannot show: dpo, best-of-2, refined." in stdout


def test_eval_policy_rejects_held_out_prompts_that_a_policy_was_trained_on(
    cached_run_flags, completed_dpo_run
):
    dpo_directory = completed_dpo_run[0]

    with pytest.raises(SystemExit, match="was trained on 4 of the held-out rows"):
        main(["eval-policy", *cached_run_flags, "--held_out=4", "--policies", str(dpo_directory)])
    baseline_flags = [f"--model_name_or_path={dpo_directory}", "--policies=best-of-2"]
    with pytest.raises(SystemExit, match="The policy base was trained on 4 of the held-out rows"):
        main(["eval-policy", *cached_run_flags, "--held_out=4", *baseline_flags])


def test_best_of_n_uses_and_saves_the_columns_of_a_prompt_file(create_tiny_model, tmp_path):
    row = {"user_id": "new", "prompt": "Tea?", "profile": "Vegan.", "checklist": ["It is kind."], "reward": 2}
    created = datetime(2024, 3, 4, tzinfo=UTC)
    Dataset.from_list([{**row, "created": created}]).to_parquet(tmp_path / "prompts.parquet")
    (tmp_path / "year.py").write_text(YEAR_REWARD_SOURCE)
    flags = [
        f"--prompts={tmp_path}/prompts.parquet",
        f"--reward={tmp_path}/year.py:score_year",
        "--preset=cpu",
    ]
    flags += [f"--model_name_or_path={create_tiny_model()}", "--num_samples=1", "--max_new_tokens=2"]

    main(["best-of-n", *flags, f"--output_dir={tmp_path / 'run'}"])

    [result] = read_jsonl(tmp_path / "run/responses.jsonl")
    assert result["reward"] == 2026
    assert result["profile"] == "Vegan."
    assert [item["criterion"] for item in result["checklist"]] == ["It is kind."]
    assert datetime.fromisoformat(result["created"]) == created
