"""`personal-align export`: merge a run's policy into weights that plain transformers and vLLM load."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import PositiveFloat

from alignment.config.arguments import DTypeName, define_option
from alignment.config.parser import parse_command
from alignment.export.exporter import DEFAULT_TOLERANCE, export_policy
from alignment.export.model_card import ExportRecord
from alignment.export.source import list_failed_gates
from alignment.report.console import print_text
from reward.errors import InputError


@dataclass
class ExportArguments:
    """The policy to export, and the directory to create."""

    run: str = define_option("", "Output directory of `dpo` or `grpo`, or a model directory within it.")
    output_dir: str = define_option(
        "runs/export", "Directory to create. One that has content is never replaced."
    )
    dtype: DTypeName | None = define_option(
        None, "Dtype of the weights. Default: the base model's if it passes verification, else float32."
    )
    tolerance: PositiveFloat = define_option(
        DEFAULT_TOLERANCE, "Largest mean error of a token's log-probability, in nats."
    )


@dataclass(frozen=True)
class ExportOptions:
    """The argument groups of `export`."""

    export: ExportArguments


def run(argv: Sequence[str]) -> ExportRecord:
    """Export a policy, and print its verification and the command that serves it.

    Args:
        argv: The command's flags.

    Returns:
        The content of `export.json`.

    Raises:
        InputError: If `--run` has no policy, `--output_dir` has content, or verification fails.
    """
    args = parse_command("export", ExportOptions, argv).options.export
    if not args.run:
        raise InputError("--run is required. Pass the --output_dir of `dpo` or `grpo`.")
    record = export_policy(Path(args.run), Path(args.output_dir), args.dtype or "auto", args.tolerance)
    if failed_gates := list_failed_gates(Path(args.run)):
        print_text(f"Warning: this policy failed its release gates. {' '.join(failed_gates)}")
    print_text(f"The model is in {args.output_dir}. To serve it:")
    print_text(f"  vllm serve {shlex.quote(args.output_dir)} --dtype {record['dtype']}")
    return record
