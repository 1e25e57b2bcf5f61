"""Finding the policy of a run, and the pretrained model that it derives from."""

from pathlib import Path

from alignment.storage.output_directory import CONFIG_FILE, RESULTS_FILE, RUN_FILE, read_config, read_run_file
from reward.checklist.writers.trained import GENERATOR_CONFIG_NAME
from reward.errors import InputError
from reward.models.checkpoints import Checkpoint
from reward.storage.artifacts import resolve_model_directory
from reward.storage.atomic_io import read_json

POLICY_COMMANDS = ("dpo", "grpo")


def open_policy(run: Path) -> Checkpoint:
    """Open the checkpoint to export, for loading in float32 on the CPU.

    Args:
        run: The output directory of `dpo` or `grpo`, or a model directory such as `rounds/1`.

    Raises:
        InputError: If `run` has no trained policy, or its base model is unavailable.
    """
    if not run.is_dir():
        raise InputError(f"--run {run} is not a directory. Pass the --output_dir of `dpo` or `grpo`.")
    if (run / RUN_FILE).exists() and (command := read_run_file(run).command) not in POLICY_COMMANDS:
        raise InputError(
            f"--run {run} is a run of `{command}`, which trains no policy. Pass a run of `dpo` or `grpo`."
        )
    model_directory = Path(resolve_model_directory(run))
    if not model_directory.is_dir():
        raise InputError(f"--run {run} has no trained model. Rerun its command to finish the training.")
    if (model_directory / GENERATOR_CONFIG_NAME).exists():
        raise InputError(f"--run {run} is a checklist generator. Pass a run of `dpo` or `grpo`.")
    return Checkpoint(model_directory, "float32", "cpu")


def list_failed_gates(run: Path) -> list[str]:
    """Return the message of each release gate that a finished run failed."""
    path = run / RESULTS_FILE
    return read_json(path).get("failed_gates", []) if path.exists() else []


def find_pretrained_model(policy: Checkpoint) -> Checkpoint | None:
    """Follow adapters and runs' configs back to the model that no run of this package trained.

    Returns:
        That model, or None if a run's `model_name_or_path` is no longer available.
    """
    checkpoint = policy
    visited_names = set()
    while checkpoint.name not in visited_names:
        visited_names.add(checkpoint.name)
        if checkpoint.base:
            checkpoint = checkpoint.base
            continue
        run = find_enclosing_run(Path(checkpoint.name)) if Path(checkpoint.name).is_dir() else None
        if run is None or not (run / CONFIG_FILE).exists():
            return checkpoint
        config = read_config(run, ["model_name_or_path"])
        try:
            checkpoint = Checkpoint(config["model_name_or_path"], revision=config.get("model_revision"))
        except InputError:
            return None
    return None


def find_enclosing_run(model_directory: Path) -> Path | None:
    """Return the run that has `model_directory` as its `model`, a round or an earlier model, or None."""
    for directory in model_directory.resolve().parents[:2]:
        if (directory / RUN_FILE).exists():
            return directory
    return None
