"""The options that a saved reward in `--reward` determines."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reward.network import is_url
from reward.saving.layout import find_feedback_file, find_reward_directory, is_stored_reward, read_manifest
from reward.saving.manifest import ChecklistComponent
from reward.storage.run_config import read_resolved_config

# The values of `--reward` that are built from the checklist options.
CONFIGURED_REWARDS = ("auto", "checklist")


def find_profile_source(reward_names: Sequence[str]) -> str | None:
    """Return the saved reward or run that writes the profiles, or None if the checklist options do."""
    if any(name in CONFIGURED_REWARDS for name in reward_names):
        return None
    return next((name for name in reward_names if not is_url(name) and is_stored_reward(name)), None)


def read_saved_reward_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that a saved reward sets, so that a run reports the models that it really uses.

    Args:
        values: A command's parsed options.

    Returns:
        The saved `judge` and `writer` and, if `--data` is unset, the saved feedback as `data`.
    """
    name = find_profile_source(values.get("reward") or ())
    if name is None:
        return {}
    directory = find_reward_directory(name)
    if directory is None:
        config = read_resolved_config(Path(name), ["judge", "writer"])
        return {"judge": config["judge"], "writer": config["writer"]}

    options: dict[str, Any] = {}
    if not values.get("data") and (feedback_path := find_feedback_file(name)):
        options["data"] = str(feedback_path)
    manifest = read_manifest(directory)
    component = None if manifest.checklist_reward is None else manifest.components[manifest.checklist_reward]
    if isinstance(component, ChecklistComponent):
        models = component.models
        writer = str(directory / models.catalog) if models.catalog else models.writer
        for option, value in (("judge", models.judge), ("writer", writer)):
            if isinstance(value, str):
                options[option] = value
    return options
