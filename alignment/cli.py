"""The `personal-align` entry point.

A command's module is imported only when it runs, so that `personal-align --help` does not import torch.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from alignment.config.help import OptionGroup


@dataclass(frozen=True)
class Command:
    """A subcommand of `personal-align`.

    Attributes:
        module: The import path of the module whose `run(argv)` executes the command.
        options_class: The name of the dataclass in `module` that has one field per argument group.
        summary: The command's line in `personal-align --help`.
    """

    module: str
    options_class: str
    summary: str


COMMANDS = {
    "dpo": Command("alignment.commands.dpo", "DPOOptions", "train one personalized policy with DPO"),
    "grpo": Command(
        "alignment.commands.grpo", "GRPOOptions", "train one personalized policy online, with GRPO or RLOO"
    ),
    "update": Command(
        "alignment.commands.update",
        "UpdateOptions",
        "update a run's policy with new logs, and compare the two",
    ),
    "best-of-n": Command(
        "alignment.commands.best_of_n", "BestOfNOptions", "select the best of N completions for each prompt"
    ),
    "refine": Command(
        "alignment.commands.refine", "RefineOptions", "refine completions, with the checklist as feedback"
    ),
    "label": Command(
        "alignment.commands.label", "LabelOptions", "build DPO preference pairs, without training"
    ),
    "score": Command("alignment.commands.score", "ScoreOptions", "compute each user's reward for responses"),
    "checklists": Command(
        "alignment.commands.checklists", "ChecklistsOptions", "print and save users' profiles and checklists"
    ),
    "train-generator": Command(
        "alignment.commands.train_generator", "TrainGeneratorOptions", "train a checklist generator on votes"
    ),
    "train-fusion": Command(
        "alignment.commands.train_fusion", "TrainFusionOptions", "fuse frozen reward models into one reward"
    ),
    "train-judge": Command(
        "alignment.commands.train_judge", "TrainJudgeOptions", "distil a judge into a small, fast one"
    ),
    "eval-reward": Command(
        "alignment.commands.eval_reward", "EvalRewardOptions", "measure pairwise accuracy on held-out users"
    ),
    "eval-policy": Command(
        "alignment.commands.eval_policy", "EvalPolicyOptions", "compare policies on held-out prompts"
    ),
    "serve": Command("alignment.commands.serve", "ServeOptions", "serve a reward over HTTP"),
    "export": Command(
        "alignment.commands.export", "ExportOptions", "merge a run's policy into plain weights"
    ),
    "serve-policy": Command(
        "alignment.commands.serve_policy", "ServePolicyOptions", "serve a policy with each user's profile"
    ),
    "check": Command(
        "alignment.commands.check", "CheckOptions", "validate votes and estimate cost, loading no model"
    ),
    "forget": Command(
        "alignment.commands.forget", "ForgetOptions", "delete a user's data from a run's files and caches"
    ),
}
# Each library raises a different error type for a failed write, so a full disk is detected by the message.
DISK_FULL_MESSAGES = ("No space left on device", "Disk quota exceeded", "unexpected pos", "file write failed")
RESUME_HINT = "Finished work is saved: run the same command to resume."
INTERRUPTED_EXIT_STATUS = 130


def load_options_class(command: str) -> type:
    """Import and return the dataclass that has one field per argument group of `command`."""
    entry = COMMANDS[command]
    return getattr(import_module(entry.module), entry.options_class)


def get_option_groups(command: str, preset: str = "cpu") -> list[OptionGroup]:
    """Describe the options that `personal-align COMMAND --help` lists, for a command reference.

    The result does not depend on the machine.

    Args:
        command: A key of `COMMANDS`.
        preset: The preset whose values are reported as the defaults.

    Returns:
        The option groups in display order. Of TRL's options, only the most used are included.

    Raises:
        KeyError: If `command` is unknown.
    """
    from alignment.config.help import describe_options
    from alignment.config.presets import load_command_defaults

    return describe_options(load_options_class(command), load_command_defaults(command, preset))


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command.

    Args:
        argv: The command name followed by its flags. Defaults to `sys.argv[1:]`.

    Raises:
        SystemExit: With a one-line message if the user can correct the error, or status 130 on an interrupt.
    """
    if argv is None:
        argv = sys.argv[1:]
    command = _parse_command_name(argv)

    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL's trainers send telemetry otherwise.
    os.environ.setdefault(
        "WANDB_ERROR_REPORTING", "false"
    )  # TRL imports both trackers if they are installed.
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal's encoding may not cover users' text.
        sys.stdout.reconfigure(errors="backslashreplace")

    try:
        _run_command(command, argv[1:])
    except KeyboardInterrupt:
        print(f"Stopped. {RESUME_HINT}", file=sys.stderr)
        sys.exit(INTERRUPTED_EXIT_STATUS)
    except Exception as error:
        message = _format_user_error(error)
        if message is None:
            raise
        sys.exit(f"error: {message}")


def _run_command(command: str, flags: Sequence[str]) -> None:
    from alignment.storage.directory_lock import release_directory_locks

    try:
        import_module(COMMANDS[command].module).run(flags)
    finally:
        release_directory_locks()


def _parse_command_name(argv: Sequence[str]) -> str:
    parser = argparse.ArgumentParser(prog="personal-align", description="Align models to individual users.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.summary)
    return parser.parse_args(argv[:1]).command


def _format_user_error(error: Exception) -> str | None:
    """Return the message for an error that the user can correct, or None if it needs a traceback."""
    from reward.errors import InputError, JudgmentError

    if isinstance(error, InputError | JudgmentError):
        return str(error)
    error_text = f"{error} {error.__context__}"
    if any(message in error_text for message in DISK_FULL_MESSAGES):
        return f"The disk is full. Free some space. {RESUME_HINT}"
    if isinstance(error, PermissionError | NotADirectoryError | FileExistsError):
        return f"{error.filename}: {error.strerror}. Choose a writable directory."
    return None
