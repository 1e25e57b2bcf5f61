"""The trackers receive the metrics, the verdict and the held-out table, and no personal text.

Weights & Biases runs offline and MLflow writes to a directory. Their tests need the `tracking` extra.
"""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from alignment.cli import main
from reward.storage.atomic_io import read_json

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "format_1"
MARKER = "zq7personal"
GRPO_FLAGS = "--num_generations=2 --per_device_train_batch_size=2 --steps_per_generation=1 --log_completions"
GRPO_COMMAND = ["grpo", *GRPO_FLAGS.split(), "--max_completion_length=4"]
DPO_COMMAND = ["dpo", "--pair_sources=votes", "--rounds=2", "--max_new_tokens=4"]


@pytest.fixture
def flags(tmp_path, monkeypatch):
    """Flags of a tiny run, with `MARKER` in every user ID, prompt and response, and in the file's name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CONSOLE", "wrap")
    for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlflow").as_uri())
    with Path(f"{MARKER}.jsonl").open("w") as file:
        for vote in map(json.loads, (FIXTURE_DIRECTORY / "votes.jsonl").read_text().splitlines()):
            print(json.dumps({name: f"{MARKER} {text}" for name, text in vote.items()}), file=file)
    options = "--preset=cpu --quality_floor=false --bf16=false --max_steps=2 --logging_steps=1 --held_out=1"
    arguments = [
        *options.split(),
        "--guided_share=0",
        f"--data={MARKER}.jsonl",
        f"--judge={FIXTURE_DIRECTORY / 'models/judge'}",
        f"--writer={FIXTURE_DIRECTORY / 'catalog.yaml'}",
        f"--model_name_or_path={FIXTURE_DIRECTORY / 'models/policy'}",
        "--output_dir=run",
    ]
    monkeypatch.setattr("sys.argv", ["personal-align", *arguments])
    return arguments


def read_files(directory):
    return b"".join(path.read_bytes() for path in Path(directory).rglob("*") if path.is_file())


def read_expected_values():
    results = read_json(Path("run/results.json"))
    return results["auto"]["verdict"], results["policies"]["trained"]["measures"]["auto"]["mean"]


def test_tensorboard_has_every_round_the_verdict_and_the_held_out_table(flags):
    main([*DPO_COMMAND, *flags, "--report_to=tensorboard"])

    verdict, held_out_mean = read_expected_values()
    [event_directory] = Path("run/tensorboard").iterdir()
    events = EventAccumulator(str(event_directory)).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4]
    assert events.Scalars("held_out/trained/measures/auto/mean")[0].value == pytest.approx(held_out_mean)
    assert events.Tensors("reward/verdict/text_summary")[0].tensor_proto.string_val == [verdict.encode()]
    assert b"| trained |" in events.Tensors("results/table_1/text_summary")[0].tensor_proto.string_val[0]
    assert MARKER.encode() not in read_files("run/tensorboard")


@pytest.mark.skipif(not find_spec("wandb"), reason="wandb is not installed")
def test_wandb_gets_no_completions_console_output_or_command_line(flags, capsys):
    main([*GRPO_COMMAND, *flags, "--report_to=wandb"])

    verdict, _ = read_expected_values()
    contents = read_files("wandb")
    assert MARKER in capsys.readouterr().out
    assert MARKER.encode() not in contents
    assert verdict.encode() in contents
    assert b"train/loss" in contents
    assert b"held_out/trained/measures/auto/mean" in contents
    [table_path] = Path("wandb").glob("*/offline-run-*/files/media/table/results/table_1*")
    assert [row[0] for row in read_json(table_path)["data"]] == ["base", "trained"]


@pytest.mark.skipif(not find_spec("mlflow"), reason="mlflow is not installed")
def test_mlflow_has_one_finished_run_for_two_rounds(flags):
    import mlflow

    main([*DPO_COMMAND, *flags, "--report_to=mlflow"])

    verdict, held_out_mean = read_expected_values()
    client = mlflow.MlflowClient()
    [run] = client.search_runs(["0"])
    assert run.info.status == "FINISHED"
    assert run.data.tags["reward/verdict"] == verdict
    assert run.data.metrics["held_out/trained/measures/auto/mean"] == pytest.approx(held_out_mean)
    assert sorted(item.step for item in client.get_metric_history(run.info.run_id, "train/loss")) == [
        1,
        2,
        3,
        4,
    ]
    assert "| trained |" in mlflow.artifacts.load_text(f"{run.info.artifact_uri}/results/table_1.md")
    assert MARKER.encode() not in read_files("mlflow")


def test_uploading_completions_is_refused_before_any_model_runs(flags):
    with pytest.raises(SystemExit, match="would upload users' prompts"):
        main([*GRPO_COMMAND, *flags, "--log_completions_hub_repo=owner/name"])

    assert not list(Path("run").glob("*.jsonl"))
