"""The options of `check`: those of the estimated command, as they would be parsed on the planned GPUs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, make_dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_type_hints

from pydantic import PositiveInt

from alignment.commands.best_of_n import BestOfNOptions
from alignment.commands.dpo import DPOOptions
from alignment.commands.grpo import GRPOOptions, RLOOOptions
from alignment.commands.label import LabelOptions
from alignment.commands.refine import RefineOptions
from alignment.config.arguments import define_option
from alignment.config.parser import (
    CommandConfig,
    parse_command,
    parse_single_option,
)
from alignment.config.presets import get_default_preset, list_presets, load_command_defaults
from alignment.estimate.hardware import GPU_SPECIFICATIONS
from alignment.storage.output_directory import RUN_FILE, read_run_file
from reward.errors import InputError

DEFAULT_OUTPUT_DIRECTORY = "runs/check"
OPTIONS_CLASSES = {
    "dpo": DPOOptions,
    "grpo": GRPOOptions,
    "label": LabelOptions,
    "best-of-n": BestOfNOptions,
    "refine": RefineOptions,
}


@dataclass
class EstimateArguments:
    """The launch to estimate."""

    command: Literal["dpo", "grpo", "label", "best-of-n", "refine"] = define_option(
        "dpo", "The command to estimate. `check` takes all of its options, and its --config file."
    )
    gpu: Literal["a100-40gb", "a100", "l40s", "h100", "h200", "b200"] | None = define_option(
        None, "The GPU to estimate for. Default: this machine, or h100 if it lacks a GPU that is needed."
    )
    num_gpus: PositiveInt = define_option(1, "Number of GPUs, with one process each.")
    completion_tokens: PositiveInt | None = define_option(
        None, "Mean length of the policy's completions, if known."
    )


def parse_launch_options(argv: Sequence[str]) -> CommandConfig[Any]:
    """Parse the flags of `check` with the options and the preset of its `--command`.

    Args:
        argv: The flags.

    Returns:
        The config of the estimated command, whose options also have the group `estimate`.

    Raises:
        InputError: If an option is unknown or invalid.
    """
    command = parse_single_option("command", argv) or "dpo"
    if command not in OPTIONS_CLASSES:
        raise InputError(f"--command must be one of {', '.join(OPTIONS_CLASSES)}; got {command!r}.")
    is_rloo = command == "grpo" and parse_single_option("algorithm", argv) == "rloo"
    groups = {**get_type_hints(RLOOOptions if is_rloo else OPTIONS_CLASSES[command])}
    groups["estimate"] = EstimateArguments

    option_names = {field.name for group in groups.values() for field in fields(group)}
    flags = _list_gpu_default_flags(command, argv, option_names)
    flags += [f"--output_dir={_select_output_directory(argv)}", *argv]
    deepspeed = None
    if "training" in groups:
        # TRL's configs derive and validate batch sizes with the number of ranks.
        config_class = groups["training"]
        groups["training"] = type(
            config_class.__name__, (config_class,), {"world_size": _parse_gpu_count(argv)}
        )
        deepspeed = parse_single_option("deepspeed", argv)
        flags += ["--deepspeed="] if deepspeed else []  # This machine need not have DeepSpeed or a GPU.

    options_class: type[Any] = make_dataclass("LaunchOptions", groups.items(), frozen=True)
    config = parse_command(command, options_class, flags)
    return replace(config, resolved={**config.resolved, "deepspeed": deepspeed}) if deepspeed else config


def _select_output_directory(argv: Sequence[str]) -> str:
    """Ignore a config file's `output_dir`, which the estimated run needs, unless it is a run of `check`."""
    directory = parse_single_option("output_dir", argv)
    if directory and Path(directory, RUN_FILE).exists() and read_run_file(Path(directory)).command == "check":
        return directory
    return DEFAULT_OUTPUT_DIRECTORY


def _parse_gpu_count(argv: Sequence[str]) -> int:
    """An invalid value is reported when all options are parsed."""
    value = str(parse_single_option("num_gpus", argv))
    return max(1, int(value)) if value.isdecimal() else 1


def _list_gpu_default_flags(command: str, argv: Sequence[str], option_names: Collection[str]) -> list[str]:
    """Return the preset's defaults that depend on the GPU's size, for `--gpu` instead of this machine."""
    gpu = GPU_SPECIFICATIONS.get(parse_single_option("gpu", argv))
    preset = parse_single_option("preset", argv) or get_default_preset()
    if gpu is None or preset not in list_presets():
        return []
    small_defaults = load_command_defaults(command, preset, gpu_bytes=0)
    large_defaults = load_command_defaults(command, preset)
    flags = []
    for name, value in load_command_defaults(command, preset, int(gpu.gigabytes * 1e9)).items():
        depends_on_gpu = name in option_names and small_defaults.get(name) != large_defaults.get(name)
        if depends_on_gpu and parse_single_option(name, argv) is None:
            flags += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return flags
