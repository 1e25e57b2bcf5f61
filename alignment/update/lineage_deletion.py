"""Deletion and readmission of a user in every run of a lineage."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from alignment.storage.directory_lock import DirectoryLock
from alignment.storage.output_directory import RUN_FILE
from alignment.storage.run_files import read_results
from alignment.storage.run_links import list_linked_runs, list_recorded_runs
from alignment.storage.user_deletion import DeletionResult, UnknownUserError, delete_user, may_contain_user
from alignment.update.lineage import list_existing_ancestors
from reward.errors import InputError
from reward.storage.forgotten_users import ForgottenUsers


@dataclass(frozen=True)
class LineageDeletion:
    """The outcome of `delete_user_from_lineage`. The paths are absolute.

    Attributes:
        result: The outcome in the directory that the caller named.
        linked_results: The outcome in each linked run from which the user was deleted.
        failures: The cause, for each linked run from which the user was not deleted.
        unlinked_runs: The runs that have the user and were not changed: a run of the lineage records their
            path, but they do not record that run.
    """

    result: DeletionResult
    linked_results: dict[Path, DeletionResult]
    failures: dict[Path, str]
    unlinked_runs: list[Path]

    def describe_failures(self) -> str:
        """Return an error message with each run in `failures`, its cause, and the command to run."""
        lines = ["The deletion is incomplete."]
        for run, cause in self.failures.items():
            lines.append(f"The user may remain in {run}: {cause} Then run `{format_forget_command(run)}`.")
        return "\n".join(lines)


def format_forget_command(directory: Path) -> str:
    """Return the command that deletes a user from `directory`. It has no ID, because output is logged."""
    return f"personal-align forget --user USER_ID --output_dir {shlex.quote(str(directory))}"


def delete_user_from_lineage(
    directory: Path, user_id: str, allow_absent: bool = False, extra_caches: Sequence[Path] = ()
) -> LineageDeletion:
    """Delete a user from a run or a saved reward, and then from every linked run.

    Args:
        directory: The output directory of a run, or a saved reward.
        user_id: The user to delete.
        allow_absent: Whether to proceed when neither `directory` nor a linked run references the user.
        extra_caches: As in `delete_user`, for `directory`.

    Returns:
        What was deleted, and where the user remains.

    Raises:
        UnknownUserError: If the user is absent and `allow_absent` is false.
        InputError: If the deletion from `directory` fails. The other runs are then unchanged.
    """
    linked_runs = list_linked_runs(directory)
    unlinked_runs = _list_unlinked_runs(directory, linked_runs)
    unlinked_runs = [run for run in unlinked_runs if may_contain_user(run, user_id)]
    try:
        result = delete_user(directory, user_id, allow_absent, extra_caches)
    except UnknownUserError:
        if not any(may_contain_user(run, user_id) for run in linked_runs):
            raise
        result = delete_user(directory, user_id, allow_absent=True, extra_caches=extra_caches)

    linked_results = {}
    failures = {}
    for run in linked_runs:
        try:
            linked_results[run] = delete_user(run, user_id, allow_absent=True, record_sources=[directory])
        except (InputError, OSError) as error:
            failures[run] = str(error)
    return LineageDeletion(result, linked_results, failures, unlinked_runs)


def readmit_user(directory: Path, user_id: str) -> tuple[list[Path], list[Path]]:
    """Accept a forgotten user's feedback again, in a run or a saved reward and in every linked run.

    Returns:
        The directories that were changed, and the unlinked runs that still record the deletion.

    Raises:
        InputError: If none of the directories records the deletion, or one is in use.
    """
    linked_runs = list_linked_runs(directory)
    paths = [path for path in (directory.resolve(), *linked_runs) if user_id in ForgottenUsers.load(path)]
    if not paths:
        raise InputError(f"--output_dir {directory} has no record of that user's deletion. Check --user.")
    for path in paths:
        with DirectoryLock(path, "forget"):
            forgotten_users = ForgottenUsers.load(path)
            forgotten_users.readmit_user(user_id)
            forgotten_users.save(path)
    unlinked_runs = _list_unlinked_runs(directory, linked_runs)
    return paths, [run for run in unlinked_runs if user_id in ForgottenUsers.load(run)]


def _list_unlinked_runs(directory: Path, linked_runs: Sequence[Path]) -> list[Path]:
    if not (directory / RUN_FILE).exists():
        return []
    runs = {directory.resolve(), *linked_runs}
    results = read_results(directory) or {}
    recorded_runs = set(list_existing_ancestors(directory, results.get("lineage")))
    for run in runs:
        recorded_runs.update(list_recorded_runs(run))
    return sorted(recorded_runs - runs)
