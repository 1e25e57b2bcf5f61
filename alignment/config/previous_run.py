"""The options that an update inherits from `--previous_run`."""

from pathlib import Path
from typing import Any

from reward.storage.run_config import CONFIG_FILE, read_resolved_config

# These describe one run. A model is uploaded before its gates are checked, so uploading is never inherited.
UNINHERITED_OPTIONS = (
    "data",
    "prompts",
    "output_dir",
    "previous_run",
    "start_from",
    "resume_from_checkpoint",
    "run_name",
    "push_to_hub",
)


def read_inherited_options(previous_run: str | None) -> dict[str, Any]:
    """Return a run's options, with absolute paths. They are empty if `previous_run` has no `config.yaml`."""
    if not previous_run or not Path(previous_run, CONFIG_FILE).is_file():
        return {}
    config = read_resolved_config(Path(previous_run))
    return {name: value for name, value in config.items() if name not in UNINHERITED_OPTIONS}
