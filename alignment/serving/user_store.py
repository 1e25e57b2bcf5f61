"""What the policy server knows about each user. All of it is in the run's files, and none in memory.

A user with posted feedback has one file in `votes/` and one in `served-profiles/`, named by a hash of the
ID. A lookup therefore does not depend on the number of users, and a change by `forget` or by another server
process takes effect at once.
"""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_random

from alignment.inference.personal_prompts import RunProfiles
from alignment.inference.user_table import FileVersion, UserTable, get_file_version
from alignment.storage.directory_lock import DirectoryLock
from alignment.storage.output_directory import (
    CORRECTION_KEY,
    FEEDBACK_FILE,
    POPULATION_FILE,
    PROFILES_FILE,
    SERVED_PROFILES_DIRECTORY,
    VOTES_DIRECTORY,
)
from alignment.storage.provenance import SOURCE_USERS_KEY
from reward.chat import get_chat_identity
from reward.data import Feedback, Preference, Rating, Statement, load_feedback
from reward.data.chronology import get_sort_time, sort_chronologically
from reward.errors import InputError
from reward.hashing import compute_hash
from reward.storage.atomic_io import read_jsonl, write_jsonl
from reward.storage.forgotten_users import ForgottenUsers

LOCK_TIMEOUT_SECONDS = 5

ProfileSource = Literal["run", "feedback", "population"]


class RunInUseError(Exception):
    """Another command is writing to the run's directory."""


class ForgottenUserError(Exception):
    """The user was deleted from the run, so their feedback is not stored."""


@dataclass(frozen=True)
class ServedProfile:
    """The profile that a user's prompts get.

    Attributes:
        text: The profile.
        source: `run` if training wrote it, `feedback` if it reflects posted feedback, and `population` for a
            user that is unknown.
        key: A hash of the inputs of a profile with posted feedback. None for any other.
        is_stale: Whether `text` lacks the latest posted feedback, and must be written again.
    """

    text: str = field(repr=False)
    source: ProfileSource
    key: str | None = None
    is_stale: bool = False


class UserStore:
    """Reads and writes the users' profiles and feedback in a run's directory.

    Args:
        run: The output directory of a `dpo` or `grpo` run.

    Raises:
        InputError: If the directory has no profiles, or has an unsupported format.
    """

    def __init__(self, run: Path) -> None:
        self.run = run
        self.run_profiles = RunProfiles(run)
        self._run_feedback = UserTable(run, FEEDBACK_FILE)
        ForgottenUsers.load(run)  # A damaged record or a missing secret fails at startup.

    def is_forgotten(self, user_id: str) -> bool:
        """Return whether the user was deleted from the run, and has not been readmitted."""
        return user_id in ForgottenUsers.load(self.run)

    def get_run_version(self) -> list[FileVersion | None]:
        """Return a value that changes when a user is deleted from the run, or the run is repeated."""
        return [get_file_version(self.run / name) for name in (PROFILES_FILE, POPULATION_FILE, FEEDBACK_FILE)]

    def read_profile(self, user_id: str | None) -> ServedProfile:
        """Return a user's stored profile. It needs no model."""
        run_text = self.run_profiles.find_profile(user_id) if user_id is not None else None
        source: ProfileSource = "population" if run_text is None else "run"
        if run_text is None:
            run_text = self.run_profiles.get_profile(None)
        posted_size = _get_file_size(self._get_path(VOTES_DIRECTORY, user_id))
        if not posted_size:
            return ServedProfile(run_text, source)

        key = compute_hash(run_text, posted_size)
        for row in _read_optional_rows(self._get_path(SERVED_PROFILES_DIRECTORY, user_id)):
            return ServedProfile(row["profile"], "feedback", key, is_stale=row["key"] != key)
        return ServedProfile(run_text, source, key, is_stale=True)

    def save_profile(self, user_id: str, profile: ServedProfile, quotes_population: bool) -> None:
        """Store a profile, unless the feedback that it was written from has since changed or been deleted.

        Raises:
            RunInUseError: If another command is using the directory.
        """
        source_users = [None, user_id] if quotes_population else [user_id]
        row = {
            "user_id": user_id,
            "profile": profile.text,
            "key": profile.key,
            SOURCE_USERS_KEY: source_users,
        }
        with self.lock_directory():
            if self.read_profile(user_id).key == profile.key:
                write_jsonl(self._get_path(SERVED_PROFILES_DIRECTORY, user_id), [row])

    def read_rows(self, user_id: str) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Return a user's stored feedback: the rows that the run was trained with, and those posted since."""
        run_rows = self._run_feedback.find_rows(user_id) if self._run_feedback.path.exists() else []
        return run_rows, _read_optional_rows(self._get_path(VOTES_DIRECTORY, user_id))

    def load_feedback(self, user_id: str, has_override: bool = False) -> list[Feedback]:
        """Return the feedback that determines a user's profile, oldest first.

        Args:
            user_id: The user.
            has_override: Whether the run's `--overrides` replaced the profile that their feedback gave.

        Returns:
            The records since the latest correction, if there is one. Otherwise the run's and the posted
            records. Where the run's profile cannot be written from its records, a stated profile with that
            text replaces them.
        """
        run_rows, posted_rows = self.read_rows(user_id)
        for index in reversed(range(len(posted_rows))):
            if posted_rows[index].get(CORRECTION_KEY):
                return _parse_rows(posted_rows[index:])
        if run_rows and not has_override:
            return _parse_rows(run_rows) + _parse_rows(posted_rows)
        run_text = self.run_profiles.find_profile(user_id)
        run_records: list[Feedback] = [Statement(user_id, [], run_text, "profile")] if run_text else []
        return run_records + _parse_rows(posted_rows)

    def add_feedback(self, user_id: str, feedback: Sequence[Feedback], is_correction: bool = False) -> None:
        """Store a user's new records. One with no timestamp becomes their most recent.

        Args:
            user_id: The user.
            feedback: Their records. Those that repeat stored feedback are ignored.
            is_correction: Whether `feedback` is one stated profile that supersedes all earlier feedback.

        Raises:
            ForgottenUserError: If the user was deleted.
            RunInUseError: If another command is using the directory.
        """
        path = self._get_path(VOTES_DIRECTORY, user_id)
        with self.lock_directory():
            if self.is_forgotten(user_id):  # Under the lock, so that no deletion comes before the write.
                raise ForgottenUserError(
                    "That user was deleted. To accept their feedback again, run `personal-align forget "
                    "--readmit` on the server's --run."
                )
            stored_records = self.load_feedback(user_id)
            timestamp = max([time.time(), *map(get_sort_time, stored_records)])
            new_rows = []
            for record in feedback if is_correction else _select_new_records(stored_records, feedback):
                dated_record = replace(record, timestamp=timestamp) if record.timestamp is None else record
                row = dated_record.to_dict()
                new_rows.append({**row, CORRECTION_KEY: True} if is_correction else row)
            if new_rows:
                write_jsonl(path, [*_read_optional_rows(path), *new_rows])

    def lock_directory(self) -> DirectoryLock:
        """Acquire the run's lock, which excludes `forget` and other server processes during a write.

        Raises:
            RunInUseError: If it is not free within `LOCK_TIMEOUT_SECONDS`.
        """
        retrying = Retrying(
            retry=retry_if_exception_type(InputError),
            wait=wait_random(0.01, 0.1),
            stop=stop_after_delay(LOCK_TIMEOUT_SECONDS),
            reraise=True,
        )
        try:
            return retrying(DirectoryLock, self.run, "serve-policy")
        except InputError:
            raise RunInUseError(f"Another command is using --run {self.run}. Retry when it ends.") from None

    def _get_path(self, directory_name: str, user_id: str | None) -> Path:
        return self.run / directory_name / f"{compute_hash(user_id)}.jsonl"


def _get_file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _read_optional_rows(path: Path) -> list[dict[str, Any]]:
    try:
        return read_jsonl(path)
    except FileNotFoundError:
        return []


def _parse_rows(rows: list[dict[str, Any]]) -> list[Feedback]:
    return sort_chronologically(load_feedback(rows)) if rows else []


def _select_new_records(stored_records: Sequence[Feedback], records: Sequence[Feedback]) -> list[Feedback]:
    """Drop each record that is stored, and each undated one that repeats the latest opinion on its subject.

    A client can therefore repeat a request, or post a growing conversation after each turn, and a user can
    still return to an earlier rating or profile.
    """
    hashes = set(map(compute_hash, stored_records))
    opinions_by_subject = dict(map(_split_opinion, sorted(stored_records, key=get_sort_time)))
    new_records = []
    for record in records:
        subject, opinion = _split_opinion(record)
        if record.timestamp is None:
            is_new = opinions_by_subject.get(subject) != opinion
        else:
            is_new = compute_hash(record) not in hashes
        if is_new:
            hashes.add(compute_hash(record))
            opinions_by_subject[subject] = opinion
            new_records.append(record)
    return new_records


def _split_opinion(record: Feedback) -> tuple[Hashable, str | float]:
    """Return what a record is about, and what it says of that."""
    prompt = get_chat_identity(record.prompt)
    if isinstance(record, Preference):
        return (prompt, frozenset([record.chosen, record.rejected])), record.chosen
    if isinstance(record, Rating):
        return (prompt, record.response), record.score
    if record.source == "profile":
        return record.source, record.text
    return (prompt, record.response, record.source, record.text), record.text
