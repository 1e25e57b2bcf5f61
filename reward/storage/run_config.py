"""A run's `config.yaml`, and the paths in it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from reward.network import is_url
from reward.storage.atomic_io import DamagedFileError

CONFIG_FILE = "config.yaml"
# The options whose value, or each of whose values, may be a path.
PATH_OPTIONS = (
    "data",
    "eval_prompts",
    "cache",
    "model_name_or_path",
    "judge",
    "writer",
    "reward",
    "auto_experts",
    "team_criteria",
    "overrides",
    "deepspeed",
)
KEYWORD_VALUES = ("auto", "checklist", "probe", "catalog", "prompted")


def read_config(directory: Path, required_keys: Iterable[str] = ()) -> dict[str, Any]:
    """Read a run's `config.yaml`.

    Args:
        directory: The output directory.
        required_keys: The options that the caller needs.

    Returns:
        The values by option name.

    Raises:
        DamagedFileError: If the file is not a YAML mapping, or lacks one of `required_keys`.
    """
    path = directory / CONFIG_FILE
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        raise DamagedFileError(path, "it is not valid YAML") from None
    if not isinstance(config, dict):
        raise DamagedFileError(path, "it is not a mapping of options")
    for key in required_keys:
        if key not in config:
            raise DamagedFileError(path, f"it has no `{key}` key")
    return config


def find_working_directory(directory: Path, config: Mapping[str, Any]) -> Path | None:
    """Return the working directory in which the run's relative `output_dir` is `directory`, or None."""
    output_path = Path(config.get("output_dir") or ".")
    if output_path.is_absolute():
        return None
    for parent in (directory.resolve(), *directory.resolve().parents):
        if (parent / output_path).resolve() == directory.resolve():
            return parent
    return None


def read_resolved_config(directory: Path, required_keys: Iterable[str] = ()) -> dict[str, Any]:
    """Call `read_config`, and make the paths valid in any working directory."""
    config = read_config(directory, required_keys)
    working_directory = find_working_directory(directory, config) or Path.cwd()
    for option in config.keys() & PATH_OPTIONS:
        value = config[option]
        if isinstance(value, list):
            config[option] = [resolve_name(str(name), working_directory) for name in value]
        elif isinstance(value, str):
            config[option] = resolve_name(value, working_directory)
    return config


def resolve_name(name: str, working_directory: Path = Path()) -> str:
    """Make the path in a name absolute, if it exists.

    Args:
        name: A path, `vllm:PATH?options`, `PATH?teacher=NAME` or `file.py:name`. Any other is unchanged.
        working_directory: The directory that the path is relative to.
    """
    if not name or name in KEYWORD_VALUES or is_url(name):
        return name
    student_name, option, teacher_name = name.partition("?teacher=")
    if option:
        return (
            resolve_name(student_name, working_directory)
            + option
            + resolve_name(teacher_name, working_directory)
        )
    for path in (name, name.removeprefix("vllm:").partition("?")[0], name.rpartition(".py:")[0] + ".py"):
        if (working_directory / path).exists():
            prefix = "vllm:" if name.startswith(f"vllm:{path}") else ""
            return f"{prefix}{(working_directory / path).resolve()}{name.removeprefix(prefix + path)}"
    return name
