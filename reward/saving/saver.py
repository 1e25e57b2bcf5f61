"""Writes a reward, and the rewards that it is built from, to a directory."""

import logging
import re
import shutil
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from reward.data.records import Feedback
from reward.errors import InputError
from reward.hashing import compute_hash
from reward.saving import layout
from reward.saving.manifest import FORMAT_VERSION, Component, ExternalObject, Manifest
from reward.saving.references import find_reference
from reward.storage.artifacts import RUN_FILE, check_format
from reward.storage.atomic_io import TEMPORARY_SUFFIX, write_json, write_jsonl, write_text
from reward.storage.forgotten_users import FORGOTTEN_USERS_FILE, ForgottenUsers

logger = logging.getLogger(__name__)


class RewardSaver:
    """Collects the components of a reward, and writes their files. `TrlReward.to_component` receives one.

    Args:
        directory: The directory to write to.
        forgotten_users: The users whose rows are left out of every table.

    Attributes:
        components: The components so far, each after those that it is built from.
        row_counts: The number of rows in each table, by its relative path.
        external_objects: The objects that were not stored.
    """

    def __init__(self, directory: Path, forgotten_users: ForgottenUsers) -> None:
        self.directory = directory
        self.components: list[Component] = []
        self.row_counts: dict[str, int] = {}
        self.external_objects: list[ExternalObject] = []
        self._forgotten_users = forgotten_users
        self._rewards: list[object] = []
        self._table_by_hash: dict[str, str] = {}
        self._names: set[str] = set()

    def add_reward(self, reward: Any) -> int:
        """Add a reward function, unless it has been added, and return the index of its component."""
        for index, added_reward in enumerate(self._rewards):
            if added_reward is reward:
                return index
        reference = find_reference(reward)
        # A subclass inherits `to_component`, which would drop what it overrides.
        if reference is None and "to_component" in vars(type(reward)):
            component = reward.to_component(self)
        else:
            component = self.add_object(reward, getattr(reward, "__name__", "reward"), reference)
        self._rewards.append(reward)
        self.components.append(component)
        return len(self.components) - 1

    def add_object(self, value: object, name: str, reference: str | None = None) -> ExternalObject:
        """Record that `value` is not stored, under a unique key that is based on `name`."""
        key = self._reserve_name(re.sub(r"\W", "", name) or "reward")
        external_object = ExternalObject(key=key, type_name=type(value).__name__, reference=reference)
        self.external_objects.append(external_object)
        return external_object

    def find_floor_owner(self, quality_floor: object) -> int | None:
        """Return the index of the first component that has the same quality floor, if there is one."""
        for index, reward in enumerate(self._rewards):
            is_stored = not isinstance(self.components[index], ExternalObject)
            if is_stored and quality_floor and getattr(reward, "quality_floor", None) is quality_floor:
                return index
        return None

    def add_feedback(self, name: str, feedback: Sequence[Feedback], initial_count: int) -> str | None:
        """Write a table of feedback, whose records after the first `initial_count` came from `add_votes`."""
        rows: list[Mapping[str, Any]] = []
        for index, record in enumerate(feedback):
            marker = {} if index < initial_count else {layout.ADDED_KEY: True}
            rows.append({**record.to_dict(), **marker})
        return self.add_table(name, rows)

    def add_table(self, name: str, rows: Iterable[Mapping[str, Any]]) -> str | None:
        """Write rows of personal data, each with a `user_id`. Equal tables are written once.

        Returns:
            The table's relative path, or None if it has no rows.
        """
        remaining_rows = [row for row in rows if row["user_id"] not in self._forgotten_users]
        if not remaining_rows:
            return None
        table_hash = compute_hash(name, [compute_hash(row) for row in remaining_rows])
        if table_hash not in self._table_by_hash:
            path = self._reserve_name(f"{layout.PERSONAL_DIRECTORY}/{name}") + ".jsonl"
            write_jsonl(self.directory / path, remaining_rows)
            self.row_counts[path] = len(remaining_rows)
            self._table_by_hash[table_hash] = path
        return self._table_by_hash[table_hash]

    def reserve_part(self, name: str) -> str:
        """Return an unused relative path for a file or directory that has no personal text."""
        return self._reserve_name(f"{layout.PARTS_DIRECTORY}/{name}")

    def _reserve_name(self, name: str) -> str:
        unique_name = name
        number = 1
        while unique_name in self._names:
            number += 1
            unique_name = f"{name}_{number}"
        self._names.add(unique_name)
        return unique_name


def save_reward(
    reward: object,
    directory: Path,
    checklist_reward: object | None = None,
    forgotten_users: ForgottenUsers | None = None,
) -> Manifest:
    """Save any reward function. A reward that `directory` already has is replaced, and other files are kept.

    Args:
        reward: The reward function.
        directory: The destination, which is created if necessary.
        checklist_reward: The `ChecklistReward` that writes the profiles, if there is one.
        forgotten_users: The users to leave out. Defaults to those that were deleted from `directory`.

    Returns:
        The content of `reward.json`.

    Raises:
        InputError: If `directory` has unrelated files that would be replaced.
    """
    _check_replaceable(directory)
    if forgotten_users is None:
        forgotten_users = ForgottenUsers.load(directory)
    staging_directory = directory / f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}"
    saver = RewardSaver(staging_directory, forgotten_users)
    try:
        checklist_index = None if checklist_reward is None else saver.add_reward(checklist_reward)
        manifest = Manifest(
            reward=saver.add_reward(reward),
            checklist_reward=checklist_index,
            has_personal_data=bool(saver.row_counts),
            components=saver.components,
            row_counts=saver.row_counts,
        )
        if manifest.has_personal_data:
            write_text(staging_directory / layout.NOTICE_FILE, [layout.NOTICE])
        write_json(staging_directory / layout.MANIFEST_FILE, manifest.model_dump())
        _replace_saved_files(staging_directory, directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)

    for external_object in saver.external_objects:
        if external_object.reference is None:
            logger.warning(
                "A %s cannot be stored. Pass it to `load_reward` as objects={%r: ...}.",
                external_object.type_name,
                external_object.key,
            )
    return manifest


def save_pretrained_reward(reward: Any, directory: Path) -> None:
    """Implement `TrlReward.save_pretrained`: check the destination, save, and report personal data."""
    if "to_component" not in vars(type(reward)) and find_reference(reward) is None:
        raise InputError(
            f"A {type(reward).__name__} cannot be saved, because its class is not one of this library's "
            "rewards. Pass it to a command as --reward file.py:name instead."
        )
    source_directory = reward.source_directory
    _check_outside_run(directory)
    if directory.resolve() != source_directory:
        _check_destination(directory)
    record_directories = [directory]
    if source_directory is not None:
        record_directories.append(source_directory)
        if (source_directory.parent / RUN_FILE).is_file():  # It is a run's `reward/`.
            record_directories.append(source_directory.parent)
    forgotten_users = ForgottenUsers.load(*record_directories)
    manifest = save_reward(reward, directory, reward.checklist_reward, forgotten_users)
    forgotten_users.save(directory)
    if manifest.has_personal_data:
        logger.warning(
            "%s contains personal data: users' IDs, feedback or overrides. Do not publish it. See its %s.",
            directory,
            layout.NOTICE_FILE,
        )


def _check_outside_run(directory: Path) -> None:
    """A run's `model/` is uploaded, and `forget` on a run does not filter a reward that is added to it."""
    for parent in (directory.resolve(), *directory.resolve().parents):
        if (parent / RUN_FILE).is_file():
            raise InputError(
                f"`directory` {directory} is inside the run {parent}. Choose a directory outside any run."
            )


def _check_destination(directory: Path) -> None:
    """Keep personal data out of directories that may be published, such as an exported model."""
    remedy = "Choose a new or empty directory, or a saved reward to replace."
    for path in (directory.resolve(), *directory.resolve().parents):
        if path.is_file():
            raise InputError(f"`directory` {directory} cannot be created, because {path} is a file. {remedy}")
        if (path / "config.json").is_file() and any(path.glob("*.safetensors")):
            raise InputError(f"`directory` {directory} would add files to the model in {path}. {remedy}")
    if (directory / layout.MANIFEST_FILE).exists():
        return
    for path in sorted(directory.glob("*")):
        if path.name != FORGOTTEN_USERS_FILE and not path.match(f".*{TEMPORARY_SUFFIX}"):
            raise InputError(
                f"`directory` {directory} contains `{path.name}`, and is not a saved reward. {remedy}"
            )


def _check_replaceable(directory: Path) -> None:
    if (directory / layout.MANIFEST_FILE).exists():
        check_format(directory / layout.MANIFEST_FILE, FORMAT_VERSION)
        return
    for name in layout.SAVED_NAMES:
        if (directory / name).exists():
            raise InputError(
                f"`directory` {directory} contains `{name}`, but no {layout.MANIFEST_FILE}. "
                "Delete it, or choose another directory."
            )


def _replace_saved_files(staging_directory: Path, directory: Path) -> None:
    """Move the new files into `directory`, and the ones that they replace into the staging directory."""
    for name in layout.SAVED_NAMES:
        if (directory / name).exists() and name != layout.MANIFEST_FILE:
            (directory / name).rename(staging_directory / f"replaced-{name}")
        if (staging_directory / name).exists():
            (staging_directory / name).replace(directory / name)
