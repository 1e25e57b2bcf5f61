"""Deletion of one user's data from an output directory and its caches, with a search for what remains."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignment.storage.directory_lock import DirectoryLock
from alignment.storage.file_deletion import (
    clear_cache,
    clear_output_directory,
    clear_saved_reward,
    list_searchable_files,
)
from alignment.storage.output_directory import (
    CACHE_DIRECTORY,
    CONFIG_FILE,
    PERSONAL_OPTIONS,
    RESULTS_FILE,
    RUN_FILE,
    locate_configured_cache,
    read_config,
    read_run_file,
    write_config,
)
from alignment.storage.table_filter import TableFilter
from alignment.storage.text_search import UserTextSearch
from reward.checklist.writers.loading import CATALOG_SUFFIXES
from reward.errors import InputError
from reward.saving.layout import MANIFEST_FILE
from reward.storage.cache import CACHE_FORMAT_FILE
from reward.storage.forgotten_users import ForgottenUsers

# An empty file that exists during a deletion. It lets a killed one be repeated when no row names the user.
DELETION_MARKER_FILE = ".forget-in-progress"


class UnknownUserError(InputError):
    """No file of a finished run or a saved reward references the user."""


@dataclass(frozen=True)
class DeletionResult:
    """The outcome of `delete_user`.

    Attributes:
        deleted_row_counts: The number of deleted rows, by top-level file or directory name.
        damaged_line_counts: The number of deleted lines that were not a valid row, by file.
        missing_caches: The run's caches that no longer exist at their recorded path.
    """

    deleted_row_counts: dict[str, int]
    damaged_line_counts: dict[Path, int]
    missing_caches: list[Path]


def delete_user(
    output_directory: Path,
    user_id: str,
    allow_absent: bool = False,
    extra_caches: Sequence[Path] = (),
    record_sources: Sequence[Path] = (),
) -> DeletionResult:
    """Delete a user's data from a run or a saved reward, and verify that no file has their ID or text.

    A hash of the ID is added to `forgotten.json`, which keeps the user out of later training runs.

    The user's own rows identify their text, so they are deleted last. A deletion that is killed or fails can
    therefore be repeated.

    Args:
        output_directory: The output directory of a run, or a saved reward.
        user_id: The user to delete.
        allow_absent: Whether to proceed when no file of a finished run references the user.
        extra_caches: Caches that the run used, besides those that it recorded.
        record_sources: Directories whose `forgotten.json` is merged into this one. The user then has the same
            hash in each, and an update counts them once.

    Returns:
        What was deleted.

    Raises:
        UnknownUserError: If the user is absent and `allow_absent` is false.
        InputError: If `output_directory` has no run or is in use, the run's cache cannot be located, or a
            file still has the user's data.
    """
    is_run = _check_directory(output_directory)
    with DirectoryLock(output_directory, "forget"):
        config = read_config(output_directory) if is_run and (output_directory / CONFIG_FILE).exists() else {}
        shared_caches = (
            _locate_shared_caches(output_directory, config, extra_caches) if is_run else extra_caches
        )
        forgotten_users = ForgottenUsers.load(output_directory, *record_sources)
        existing_caches = list(filter(_is_cache, shared_caches))
        tables = TableFilter(output_directory, user_id, _can_writer_quote(config))
        if not allow_absent and not tables.contains_user() and config.get("user") != user_id:
            _reject_if_finished(output_directory)
        marker_path = output_directory / DELETION_MARKER_FILE
        marker_path.touch()
        forgotten_users.add(user_id)
        forgotten_users.save(output_directory)

        if is_run:
            _delete_unattributed_data(output_directory, config)
        else:
            clear_saved_reward(output_directory)
        for cache_directory in existing_caches:
            clear_cache(cache_directory, is_exclusive=False)
        tables.remove_derived_rows()
        remaining_paths = list_searchable_files([output_directory, *existing_caches])
        table_paths = {path.resolve() for path in tables.paths}
        _verify_files([path for path in remaining_paths if path.resolve() not in table_paths], tables.search)
        tables.remove_own_rows()
        _verify_files(tables.paths, tables.search)

        marker_path.unlink()
    missing_caches = [path for path in shared_caches if path not in existing_caches]
    return DeletionResult(dict(tables.removed_counts), tables.damaged_counts, missing_caches)


def may_contain_user(run: Path, user_id: str) -> bool:
    """Return whether a row of `run` names the user, or an unfinished deletion or a damaged file may."""
    if (run / DELETION_MARKER_FILE).exists():
        return True
    try:
        return TableFilter(run, user_id, writer_can_quote=False).contains_user()
    except InputError, OSError:
        return True


def _check_directory(directory: Path) -> bool:
    """Return True for a run, and False for a saved reward. Anything else is an error."""
    if (directory / RUN_FILE).exists():
        return True
    if not (directory / MANIFEST_FILE).exists():
        raise InputError(
            f"--output_dir {directory} has no {RUN_FILE} or {MANIFEST_FILE}. "
            "Pass a run's output directory, or a saved reward."
        )
    parent = directory.resolve().parent
    if (parent / RUN_FILE).exists():
        raise InputError(f"--output_dir {directory} is only part of a run. Pass --output_dir {parent}.")
    return False


def _is_cache(path: Path) -> bool:
    return (path / CACHE_FORMAT_FILE).exists()


def _locate_shared_caches(
    output_directory: Path, config: Mapping[str, Any], extra_caches: Sequence[Path]
) -> list[Path]:
    """Return every `--cache` directory that a run in `output_directory` has used."""
    recorded_caches = read_run_file(output_directory).caches
    configured_caches = locate_configured_cache(output_directory, config)
    if recorded_caches is None and not extra_caches and not configured_caches:
        has_own_cache = (output_directory / CACHE_DIRECTORY).exists()
        if config.get("cache") or not has_own_cache:
            raise InputError(
                f"The run in {output_directory} used a --cache whose location it did not record, or that has "
                "moved. Pass that directory with --cache, even if it no longer exists."
            )
    paths = [*(recorded_caches or ()), *configured_caches, *extra_caches]
    return list(dict.fromkeys(path.resolve() for path in paths))


def _can_writer_quote(config: Mapping[str, Any]) -> bool:
    writer = str(config.get("teacher") or config.get("writer"))
    return writer not in ("catalog", "probe") and Path(writer).suffix not in CATALOG_SUFFIXES


def _reject_if_finished(output_directory: Path) -> None:
    """Reject a user whom no file names, unless an unfinished run or deletion can explain that."""
    is_finished = any((output_directory / name).exists() for name in (RESULTS_FILE, MANIFEST_FILE))
    if is_finished and not (output_directory / DELETION_MARKER_FILE).exists():
        raise UnknownUserError(
            f"No file in {output_directory} names that user. "
            "Check --user, or pass --even_if_absent to clear the caches."
        )


def _delete_unattributed_data(output_directory: Path, config: Mapping[str, Any]) -> None:
    clear_output_directory(output_directory)
    own_cache = output_directory / CACHE_DIRECTORY
    if own_cache.is_dir():
        clear_cache(own_cache, is_exclusive=not own_cache.is_symlink())
    if any(config.get(option) for option in PERSONAL_OPTIONS):
        write_config(output_directory, config)


def _verify_files(paths: Iterable[Path], search: UserTextSearch) -> None:
    matching_paths = [str(path) for path in paths if search.matches_file(path)]
    if matching_paths:
        raise InputError(
            f"The user is not deleted: their ID or text is still in {', '.join(matching_paths)}. "
            "Delete, edit or move those files, then run this command again."
        )
