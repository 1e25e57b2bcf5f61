"""Descriptions of a command's options, for `--help` and the command reference."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, fields, replace
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from transformers import TrainingArguments
from trl import ModelConfig

HELP_WIDTH = 100
HELP_INDENT = 28
# By field name in a command's options class. Any other group's title is its capitalized field name.
GROUP_TITLES = {
    "checklist": "Checklist reward",
    "pairs": "Sampling and preference pairs",
    "held_out": "Held-out evaluation",
    "gates": "Release gates",
    "online": "Online training",
}
TRL_GROUP_TITLE = "Model and trainer (TRL's most used options; --help_all lists all of them)"
COMMON_TRL_OPTIONS = {
    "model_name_or_path": "Model to train: a Hub name or a directory.",
    "output_dir": "Output directory.",
    "use_peft": "Train a LoRA adapter instead of all weights.",
    "learning_rate": "Peak learning rate.",
    "num_train_epochs": "Number of training epochs.",
    "per_device_train_batch_size": "Batch size per device.",
    "num_generations": "Completions sampled per prompt.",
    "max_completion_length": "Maximum completion length in tokens.",
    "use_vllm": "Generate completions with vLLM.",
    "deepspeed": "zero1, zero2, zero3, zero3_offload or a DeepSpeed config file.",
}


@dataclass(frozen=True)
class Option:
    """One command-line option.

    Attributes:
        flag: The flag, such as "--num_samples".
        type_name: "str", "int", "float" or "bool". For a list option, the type of its elements.
        help: The description.
        default: The default value, or None if there is none.
        choices: The allowed values. Empty if any value of the type is allowed.
        is_list: Whether the flag takes one or more values.
        is_required: Whether the flag must be passed.
    """

    flag: str
    type_name: str
    help: str
    default: object = None
    choices: tuple[str, ...] = ()
    is_list: bool = False
    is_required: bool = False

    def format_metavar(self) -> str:
        """Return the placeholder of the flag's value, such as "INT", "STR..." or "{prompt,user}"."""
        metavar = "{" + ",".join(self.choices) + "}" if self.choices else self.type_name.upper()
        return f"{metavar}..." if self.is_list else metavar

    def format_default(self) -> str:
        """Return the default as it is written on a command line, or "" if there is none."""
        if isinstance(self.default, list):
            return " ".join(map(str, self.default))
        if isinstance(self.default, bool):
            return str(self.default).lower()
        return "" if self.default is None else str(self.default)


@dataclass(frozen=True)
class OptionGroup:
    """Options that are listed together under `title`."""

    title: str
    options: tuple[Option, ...]


CONFIG_OPTION = Option("--config", "str", "YAML file of options. Flags override it; it overrides the preset.")


def is_trl_config(argument_class: type) -> bool:
    """Return whether `argument_class` is a TRL model or trainer config, and not one of our groups."""
    return issubclass(argument_class, (ModelConfig, TrainingArguments))


def describe_options(options_class: type, defaults: Mapping[str, object]) -> list[OptionGroup]:
    """Describe our options, and the most used of TRL's.

    Args:
        options_class: A dataclass with one field per argument group.
        defaults: Values, by option name, that replace the defaults of the dataclass fields.

    Returns:
        One group per argument class of ours, then one group of TRL's options if the command has any.
    """
    groups = []
    trl_options = []
    for group_name, argument_class in get_type_hints(options_class).items():
        if is_trl_config(argument_class):
            trl_options += _describe_common_trl_options(argument_class, defaults)
            continue
        options = []
        for field in fields(argument_class):
            options.append(_describe_field(argument_class, field, defaults))
            if field.name == "preset":  # Every command that has presets also reads a config file.
                options.append(CONFIG_OPTION)
        title = GROUP_TITLES.get(group_name, group_name.replace("_", " ").capitalize())
        groups.append(OptionGroup(title, tuple(options)))
    if trl_options:
        groups.append(OptionGroup(TRL_GROUP_TITLE, tuple(trl_options)))
    return groups


def format_help(program: str, groups: Sequence[OptionGroup]) -> str:
    """Format the text of `--help`.

    Args:
        program: The program and command name, for the usage line.
        groups: The options to list.

    Returns:
        The text, wrapped at `HELP_WIDTH` columns.
    """
    lines = [f"usage: {program} [OPTION ...]    (defaults are in brackets)"]
    for group in groups:
        lines += ["", f"{group.title}:"]
        for option in group.options:
            lines += _format_option(option)
    return "\n".join(lines)


def _describe_common_trl_options(config_class: type, defaults: Mapping[str, object]) -> list[Option]:
    fields_by_name = {field.name: field for field in fields(config_class)}
    options = []
    for name, help_text in COMMON_TRL_OPTIONS.items():
        if name in fields_by_name:
            option = _describe_field(config_class, fields_by_name[name], defaults)
            options.append(replace(option, help=help_text))
    return options


def _describe_field(argument_class: type, field: Field[Any], defaults: Mapping[str, object]) -> Option:
    annotation = get_type_hints(argument_class)[field.name]
    if NoneType in get_args(annotation):
        # `TrlParser` parses an optional union that includes `str` as a string.
        members = get_args(annotation)
        annotation = str if str in members else members[0]
    is_list = get_origin(annotation) is list
    if is_list:
        [annotation] = get_args(annotation)
    choices = field.metadata.get("choices") or ()
    if get_origin(annotation) is Literal:
        choices = get_args(annotation)
        annotation = str

    default = field.default if field.default_factory is MISSING else field.default_factory()
    is_required = default is MISSING
    return Option(
        flag=f"--{field.name}",
        type_name=annotation.__name__,
        help=field.metadata.get("help", ""),
        default=None if is_required else defaults.get(field.name, default),
        choices=tuple(choices),
        is_list=is_list,
        is_required=is_required,
    )


def _format_option(option: Option) -> list[str]:
    usage = f"  {option.flag} {option.format_metavar()}  "
    default = option.format_default()
    return textwrap.wrap(
        f"{option.help} [{default}]" if default else option.help,
        width=HELP_WIDTH,
        initial_indent=usage.ljust(HELP_INDENT),
        subsequent_indent=" " * HELP_INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )
