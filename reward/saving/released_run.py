"""The users' feedback of a run that saved no reward, as those of release 0.1 did not."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reward.chat import get_prompt_key
from reward.data import Feedback, Statement, load_feedback
from reward.data.records import is_profile, select_preferences
from reward.errors import InputError
from reward.hashing import compute_hash
from reward.saving.stored_feedback import load_optional_feedback
from reward.storage.atomic_io import read_json, read_jsonl
from reward.storage.forgotten_users import ForgottenUsers
from reward.storage.run_config import read_resolved_config

logger = logging.getLogger(__name__)


def recover_feedback(directory: Path, include_held_out: bool = False) -> list[Feedback]:
    """Recover the feedback that a run's profiles were written from.

    Such a run stored only a sample of its feedback, and each user's profile. So the feedback is read from the
    run's `--data`, if that still has the sample. Otherwise it is the sample and, if the sample is incomplete,
    each stored profile as a stated one. A user who was deleted from the run is never included.

    Args:
        directory: The run's output directory.
        include_held_out: Whether to include the feedback on held-out prompts, if `--data` still has it.

    Returns:
        The records.

    Raises:
        InputError: If a file is damaged, or the run has neither profiles nor a readable `--data`.
    """
    config = read_resolved_config(directory)
    profile_rows = _read_rows(directory / "profiles.jsonl")
    sample = read_population(directory)
    feedback = _reload_data(config)
    if feedback is not None and set(map(compute_hash, sample)) <= set(map(compute_hash, feedback)):
        excluded_ids = ForgottenUsers.load(directory).select_members(record.user_id for record in feedback)
        if profile_rows:
            excluded_ids |= {record.user_id for record in feedback} - {row["user_id"] for row in profile_rows}
        feedback = [record for record in feedback if record.user_id not in excluded_ids]
        return feedback if include_held_out else _remove_held_out(feedback, directory, config)

    if not profile_rows:
        raise InputError(
            f"The run in {directory} stored no feedback, and its --data {config.get('data')} cannot be read. "
            "Restore that file, or repeat the run."
        )
    if len(select_preferences(sample)) == _count_training_votes(directory):
        return sample
    logger.warning(
        "The run in %s stored only a sample of its feedback, and its --data has moved or changed. Each "
        "user's stored profile is used as a stated one, so the rewards differ from the run's.",
        directory,
    )
    profiles = [Statement(row["user_id"], [], row["profile"], "profile") for row in profile_rows]
    return [*sample, *(profile for profile in profiles if profile.user_id is not None and profile.text)]


def read_population(directory: Path) -> list[Feedback]:
    """Return a run's population sample, which is empty if it stored none."""
    return load_optional_feedback(_read_rows(directory / "population.jsonl"))


def _read_rows(path: Path) -> list[dict[str, Any]]:
    return read_jsonl(path) if path.exists() else []


def _reload_data(config: Mapping[str, Any]) -> list[Feedback] | None:
    if not config.get("data") or not Path(config["data"]).exists():
        return None
    columns = dict(entry.split("=", 1) for entry in config.get("columns") or ())
    try:
        return load_feedback(config["data"], columns, skip_bad_rows=bool(config.get("skip_bad_rows")))
    except InputError:
        return None


def _remove_held_out(feedback: list[Feedback], directory: Path, config: Mapping[str, Any]) -> list[Feedback]:
    """Keep the feedback on the training prompts. With a split by user, a run keeps all of it."""
    training_rows = _read_rows(directory / "trained_on.jsonl")
    if not training_rows or (config.get("split") == "user" and not config.get("eval_prompts")):
        return feedback
    training_keys = {get_prompt_key(row["prompt"]) for row in training_rows}
    return [item for item in feedback if is_profile(item) or get_prompt_key(item.prompt) in training_keys]


def _count_training_votes(directory: Path) -> int | None:
    path = directory / "results.json"
    counts = read_json(path).get("data", {}) if path.exists() else {}
    return counts["votes"] - counts.get("held_out_votes", 0) if "votes" in counts else None
