"""Gives an update the results that the previous run cached, without making it depend on that directory."""

import shutil
import uuid
from pathlib import Path

from alignment.storage.file_deletion import HASH_NAME_PATTERN, TEXT_FREE_STAGES
from reward.storage.atomic_io import TEMPORARY_SUFFIX

# Their keys include all users' feedback, so an update cannot reuse them.
SKIPPED_STAGES = ("auto", "auto-scores", "auto-fusions")


def import_cache(source: Path, destination: Path, include_text: bool) -> None:
    """Add the entries of one cache to another. Several ranks may do so at once.

    Args:
        source: The previous run's cache, which need not exist.
        destination: The update's cache.
        include_text: Whether to import the stages that have text. They cannot be attributed to a user.
    """
    if source.resolve() == destination.resolve():
        return
    for path in source.glob("[!.]*/*"):
        stage = path.parent.name
        is_included = stage in TEXT_FREE_STAGES or (include_text and stage not in SKIPPED_STAGES)
        target = destination / stage / path.name
        if is_included and HASH_NAME_PATTERN.fullmatch(path.name) and not target.exists():
            target.parent.mkdir(exist_ok=True)
            _import_entry(path, target)


def _import_entry(path: Path, target: Path) -> None:
    """A shard is only ever replaced, so it can be a hard link. A directory's arrays are appended to."""
    if path.is_file():
        try:
            target.hardlink_to(path)
        except OSError:  # Another file system, or another rank was first.
            pass
        else:
            return
    temporary_path = target.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    path.copy(temporary_path)
    try:
        temporary_path.rename(target)
    except OSError:  # Another rank has created the directory.
        shutil.rmtree(temporary_path)
