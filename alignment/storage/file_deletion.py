"""Deletion of the files that cannot be attributed to a user, and the list of those that remain.

Everything that a command writes is deleted, unless it is a table or is known to have no personal text. A file
that no command wrote is never deleted.
"""

import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from alignment.storage.output_directory import (
    CACHE_DIRECTORY,
    DIRECTORY_NAMES,
    FILE_NAMES,
    JSONL_FILES,
    PROMPTING_GUIDE_FILE,
    REWARD_DIRECTORY,
    SHAREABLE_NAMES,
    TABLE_DIRECTORIES,
)
from reward.saving.layout import NOTICE_FILE, PARTS_DIRECTORY, PERSONAL_DIRECTORY
from reward.storage.atomic_io import TEMPORARY_SUFFIX
from reward.storage.cache import CACHE_FORMAT_FILE, LOCKS_DIRECTORY

TEMPORARY_PATTERN = f".*{TEMPORARY_SUFFIX}"
# The name of a shard, or of a directory of features, weights or checkpoints.
HASH_NAME_PATTERN = re.compile(r"[0-9a-f]{32}(\.jsonl)?")
# Cache keys are hashes, so an entry cannot be attributed to a user. These stages have only scores.
TEXT_FREE_STAGES = ("judgments",)
# These have the text of this package, a catalog or the base model, which a user's text can match by chance.
CONSTANT_FILE_PATTERNS = (
    PROMPTING_GUIDE_FILE,
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    NOTICE_FILE,
    f"{PARTS_DIRECTORY}/catalog*.json",
)


def clear_output_directory(directory: Path) -> None:
    """Delete the temporary files, and every output other than the tables, the cache and shareable files."""
    retained_names = {*SHAREABLE_NAMES, *JSONL_FILES, CACHE_DIRECTORY, REWARD_DIRECTORY, *TABLE_DIRECTORIES}
    for name in (*FILE_NAMES, *DIRECTORY_NAMES):
        if name not in retained_names:
            _delete_path(directory / name)
    for name in TABLE_DIRECTORIES:
        for path in list((directory / name).glob("*")):
            if path.suffix != ".jsonl":
                _delete_path(path)
    _delete_temporary_files(directory)
    clear_saved_reward(directory / REWARD_DIRECTORY)


def clear_saved_reward(directory: Path) -> None:
    """Delete the temporary files that an interrupted save or deletion left in a saved reward."""
    _delete_temporary_files(directory)
    _delete_temporary_files(directory / PERSONAL_DIRECTORY)


def clear_cache(directory: Path, is_exclusive: bool) -> None:
    """Delete the temporary files of a cache, and every stage that is not known to be free of text.

    Args:
        directory: The cache directory.
        is_exclusive: Whether it can have no other content. If False, only subdirectories that have the layout
            of a stage are deleted.
    """
    _delete_temporary_files(directory)
    for path in list(directory.iterdir()):
        if path.name in TEXT_FREE_STAGES:
            _delete_temporary_files(path)
        elif path.name not in (CACHE_FORMAT_FILE, LOCKS_DIRECTORY) and (is_exclusive or _is_stage(path)):
            _delete_path(path)


def list_searchable_files(directories: Iterable[Path]) -> list[Path]:
    """List the files under `directories` that must not contain a deleted user's text."""
    paths: set[Path] = set()
    for directory in directories:
        for path in directory.iterdir():
            is_output = path.name in (*FILE_NAMES, *DIRECTORY_NAMES)
            if is_output or not path.is_symlink():
                paths.update(_list_files(path))
    return sorted(path for path in paths if not any(map(path.match, CONSTANT_FILE_PATTERNS)))


def _list_files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for nested_path in path.rglob("*"):
        if nested_path.is_file(follow_symlinks=False):
            yield nested_path


def _is_stage(path: Path) -> bool:
    """Return whether `path` is a directory in which every entry, and at least one, is a cache entry."""
    return path.is_dir() and {_is_cache_entry(entry) for entry in path.iterdir()} == {True}


def _is_cache_entry(path: Path) -> bool:
    return bool(HASH_NAME_PATTERN.fullmatch(path.name)) or path.match(TEMPORARY_PATTERN)


def _delete_temporary_files(directory: Path) -> None:
    for path in list(directory.glob(TEMPORARY_PATTERN)):
        _delete_path(path)


def _delete_path(path: Path) -> None:
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif path.is_symlink():  # Its target may have other content.
        for entry in list(filter(_is_cache_entry, path.iterdir())):
            _delete_path(entry)
    else:
        # Rename first, so that a kill leaves no half of a checkpoint for a later run to load.
        shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")))
