"""Format versions and locations of stored artifacts."""

from pathlib import Path
from typing import Any

from reward.errors import InputError
from reward.storage.atomic_io import DamagedFileError, read_json

RUN_FILE = "run.json"
RUN_FORMAT_VERSION = 1
MODEL_DIRECTORY = "model"


def check_format(path: Path, supported_version: int) -> dict[str, Any]:
    """Read a JSON file and check the version under its `format` key.

    Args:
        path: Path of the JSON file.
        supported_version: The format version that this release reads.

    Returns:
        The contents of the file. Its keys depend on the artifact.

    Raises:
        InputError: If the file is damaged or has another format version.
    """
    metadata: dict[str, Any] = read_json(path)
    if not isinstance(metadata, dict) or "format" not in metadata:
        raise DamagedFileError(path, "it has no `format` key")
    version = metadata["format"]
    if version != supported_version:
        raise InputError(
            f"{path} has format {version}; this release reads {supported_version}. Upgrade personal-align."
        )
    return metadata


def resolve_model_directory(name: str | Path) -> str:
    """Resolve the output directory of a run to the model that the run saved.

    Args:
        name: A run directory (recognized by its `run.json`), or any other model name or path.

    Returns:
        The `model/` subdirectory of a run directory. Any other `name` is returned as a string.
    """
    directory = Path(name)
    if (directory / RUN_FILE).exists():
        return str(directory / MODEL_DIRECTORY)
    return str(name)
