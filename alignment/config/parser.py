"""Parsing of a command's options. In order of precedence: flags, `--config`, `--previous_run`, the preset."""

import argparse
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn, get_type_hints

import yaml
from trl import TrlParser

from alignment.config.arguments import validate_arguments
from alignment.config.generation_backend import apply_generation_backend
from alignment.config.help import describe_options, format_help, is_trl_config
from alignment.config.presets import (
    get_default_preset,
    get_device_defaults,
    list_presets,
    load_command_defaults,
)
from alignment.config.previous_run import read_inherited_options
from alignment.config.saved_reward import read_saved_reward_options
from alignment.report.console import print_text
from reward.data.documents import read_document
from reward.errors import InputError
from reward.models.device import get_default_device, get_gpu_memory
from reward.network import is_url, validate_url

DEEPSPEED_CONFIG_DIRECTORY = Path(__file__).parents[2] / "ds_configs"
SECRET_OPTIONS = {"hub_token"}


@dataclass(frozen=True)
class CommandConfig[Options]:
    """The parsed options of a command.

    Attributes:
        command: The command name.
        options: An instance of the command's options class, with one field per argument group.
        resolved: Values by option name, without secrets. As a `--config` file, they reproduce the run.
    """

    command: str
    options: Options
    resolved: dict[str, Any]


class _Parser(TrlParser):
    """Raises `InputError` where argparse would exit. `parse_command` handles `--help`."""

    def __init__(self, argument_classes: Sequence[type] = (), prog: str | None = None) -> None:
        super().__init__(argument_classes, prog=prog, add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse_single_option(name: str, argv: Sequence[str]) -> Any:
    """Read one option before the rest, when its value determines which other options exist.

    Args:
        name: The option name, without dashes.
        argv: The command's flags.

    Returns:
        The flag's value, or else the value in the `--config` file, or else that of `--previous_run`, or else
        None.

    Raises:
        InputError: If the flag has no value or the config file cannot be read.
    """
    parser = _Parser()
    parser.add_argument("--config")
    parser.add_argument(f"--{name}")
    namespace, _ = parser.parse_known_args(argv)
    value = getattr(namespace, name) or _read_config_file(namespace.config).get(name)
    if value is None and name != "previous_run":
        return read_inherited_options(parse_single_option("previous_run", argv)).get(name)
    return value


def parse_command[Options](
    command: str, options_class: type[Options], argv: Sequence[str]
) -> CommandConfig[Options]:
    """Parse and validate a command's options. The config file's `env` section is exported to `os.environ`.

    Args:
        command: The command name, which selects the sections of the preset.
        options_class: A dataclass with one field per argument group.
        argv: The command's flags.

    Returns:
        The argument groups, and the values to save in `config.yaml`.

    Raises:
        InputError: If an option is unknown or has an invalid value.
        SystemExit: After printing the help, if `argv` has `--help` or `--help_all`.
    """
    argument_classes = list(get_type_hints(options_class).values())
    option_names = _list_option_names(argument_classes)
    pre_parser = _create_pre_parser(command)
    pre_options, flags = pre_parser.parse_known_args(argv)

    config = _read_config_file(pre_options.config)
    for name, value in config.pop("env", {}).items():
        os.environ[name] = str(value)
    _check_names(config, option_names, f"{pre_options.config}: unknown key")
    if "previous_run" in option_names:
        inherited = read_inherited_options(parse_single_option("previous_run", argv))
        config = {name: value for name, value in inherited.items() if name in option_names} | config
    preset = pre_options.preset or _select_preset(pre_parser, config)
    defaults = {**_load_defaults(command, preset, option_names), **config}
    if "preset" in option_names:
        defaults["preset"] = preset

    parser = _Parser(argument_classes, pre_parser.prog)
    parser.set_defaults(**defaults)  # For `--help_all`, and for values that have no flag form, such as None.
    if pre_options.help or pre_options.help_all:
        sections = [format_help(parser.prog, describe_options(options_class, defaults))]
        if pre_options.help_all:
            sections.append(_format_trl_help(argument_classes, defaults))
        print_text("\n".join(sections).rstrip())
        parser.exit()

    # `TrlParser` checks types and choices only for flags, so the values from files are passed as flags too.
    flags = _format_flags(defaults) + flags
    namespace, unknown_flags = parser.parse_known_args(flags)
    if unknown_flags:
        unknown_name = unknown_flags[0].lstrip("-").partition("=")[0]
        _check_names([unknown_name], option_names, "unknown option")
    saved_reward_options = read_saved_reward_options(vars(namespace))
    vars(namespace).update(saved_reward_options)
    flags += _format_flags(saved_reward_options)
    groups = _parse_groups(parser, flags + _resolve_deepspeed_flags(namespace))
    apply_generation_backend(command, groups, keep_writer=bool(saved_reward_options))
    resolved = _select_saved_values(parser, namespace, argument_classes, defaults)
    _validate_urls(resolved)
    return CommandConfig(command, options_class(*groups), resolved)


def _create_pre_parser(command: str) -> _Parser:
    """Create the parser of the flags that are needed before the defaults are known."""
    parser = _Parser(prog=f"personal-align {command}")
    parser.add_argument("--config")
    parser.add_argument("--preset", choices=list_presets())
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--help_all", "--help-all", action="store_true")
    return parser


def _read_config_file(path: str | None) -> dict[str, Any]:
    return read_document(path, dict[str, Any], yaml.SafeLoader) if path else {}


def _list_option_names(argument_classes: Iterable[type]) -> list[str]:
    names: list[str] = []
    for argument_class in argument_classes:
        names.extend(field.name for field in fields(argument_class) if field.init)
    return names


def _check_names(names: Iterable[str], option_names: Sequence[str], error_prefix: str) -> None:
    for name in names:
        if name not in option_names:
            close_matches = get_close_matches(name, option_names, 1)
            remedy = f"Did you mean `{close_matches[0]}`?" if close_matches else "See --help_all."
            raise InputError(f"{error_prefix} `{name}`. {remedy}")


def _select_preset(pre_parser: _Parser, config: Mapping[str, Any]) -> str:
    """Return the config file's preset, or else the device's. Parsing it as a flag validates it."""
    preset = config.get("preset", get_default_preset())
    return pre_parser.parse_args(["--preset", str(preset)]).preset


def _load_defaults(command: str, preset: str, option_names: Sequence[str]) -> dict[str, Any]:
    gpu_bytes = get_gpu_memory(get_default_device())
    defaults = {**get_device_defaults(), **load_command_defaults(command, preset, gpu_bytes)}
    return {name: value for name, value in defaults.items() if name in option_names}


def _format_trl_help(argument_classes: Sequence[type], defaults: Mapping[str, Any]) -> str:
    """Return argparse's help for every TRL option of a command, or "" if it has none."""
    trl_classes = list(filter(is_trl_config, argument_classes))
    if not trl_classes:
        return ""
    parser = _Parser(trl_classes)
    parser.usage = argparse.SUPPRESS
    parser.set_defaults(**defaults)
    return f"\nAll of TRL's {parser.format_help()}"


def _format_flags(values: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in values.items():
        if value is None or value == []:
            continue
        if isinstance(value, list):
            flags += [f"--{name}", *map(str, value)]
        elif isinstance(value, dict):
            flags.append(f"--{name}={json.dumps(value)}")
        else:
            flags.append(f"--{name}={value}")
    return flags


def _resolve_deepspeed_flags(namespace: argparse.Namespace) -> list[str]:
    """Return a flag that replaces the name of a packaged DeepSpeed config, such as zero3, with its path."""
    name = getattr(namespace, "deepspeed", None)
    if not name:
        return []
    if not find_spec("deepspeed"):
        raise InputError(
            f"--deepspeed {name}: DeepSpeed is not installed. Run `pip install 'personal-align[deepspeed]'`."
        )
    if getattr(namespace, "use_cpu", False):
        raise InputError(f"--deepspeed needs GPUs, and this run is on the CPU. Remove `--deepspeed {name}`.")
    packaged_paths = {path.stem: path for path in DEEPSPEED_CONFIG_DIRECTORY.glob("*.json")}
    return [f"--deepspeed={packaged_paths[name]}"] if name in packaged_paths else []


def _parse_groups(parser: _Parser, flags: list[str]) -> Sequence[object]:
    try:
        groups = parser.parse_args_into_dataclasses(flags, look_for_args_file=False)
    except ValueError as error:
        raise InputError(str(error)) from None
    for group in groups:
        if not is_trl_config(type(group)):  # TRL's configs validate themselves.
            validate_arguments(group)
    return groups


def _select_saved_values(
    parser: _Parser,
    namespace: argparse.Namespace,
    argument_classes: Sequence[type],
    defaults: Mapping[str, Any],
) -> dict[str, Any]:
    """Return all of our options, and the TRL options that a preset, a config file or a flag set."""
    trl_names = _list_option_names(filter(is_trl_config, argument_classes))
    saved_values = {}
    for name, value in vars(namespace).items():
        is_set = name in defaults or value != parser.get_default(name)
        if name not in SECRET_OPTIONS and (is_set or name not in trl_names):
            saved_values[name] = value
    return saved_values


def _validate_urls(values: Mapping[str, Any]) -> None:
    """Reject URLs that contain credentials, because option values are printed and saved."""
    for value in values.values():
        elements = value if isinstance(value, list) else [value]
        for element in elements:
            if is_url(element):
                validate_url(element)
