"""`personal-align update`: continue a `dpo` or `grpo` run with new logs, and compare the two policies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from alignment.commands import dpo, grpo
from alignment.config.arguments import DataArguments, GateArguments, UpdateArguments, define_option
from alignment.config.parser import parse_command, parse_single_option
from alignment.update.previous_run import FinishedRun
from reward.errors import InputError

HELP_FLAGS = {"-h", "--help", "--help_all", "--help-all"}


@dataclass
class NewRunArguments:
    """The run that the update writes."""

    output_dir: str = define_option(
        "",
        "A new output directory (required). Any other option of the previous run's command may be set too.",
    )


@dataclass(frozen=True)
class UpdateOptions:
    """The main argument groups of `update`. It takes every option of the previous run's command."""

    update: UpdateArguments
    data: DataArguments
    gates: GateArguments
    output: NewRunArguments


def run(argv: Sequence[str]) -> dict[str, Any]:
    """Run the command of `--previous_run`, whose options are the defaults, as an update.

    Args:
        argv: The command-line arguments after the command's name.

    Returns:
        The content of `results.json`.

    Raises:
        InputError: If an option, the data or the previous run is invalid.
        SystemExit: With status 3 if a gate fails, after all outputs are saved.
    """
    if HELP_FLAGS.intersection(argv):
        parse_command("update", UpdateOptions, ["--help"])
    previous_run = parse_single_option("previous_run", argv)
    if not previous_run or not parse_single_option("output_dir", argv):
        raise InputError(
            "update needs --previous_run, the last training run's directory, and a new --output_dir."
        )
    command = dpo if FinishedRun.open(previous_run).command == "dpo" else grpo
    return command.run(argv)
