"""Merges new feedback into a run's, without duplicates and without what a correction superseded."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from alignment.storage.output_directory import CORRECTION_KEY, CORRECTIONS_FILE, VOTES_DIRECTORY
from alignment.storage.run_files import read_table
from reward.data import Feedback, Rating, load_feedback
from reward.data.chronology import drop_repeated_profiles, get_sort_time, keep_latest
from reward.data.records import is_profile
from reward.hashing import compute_hash
from reward.storage.atomic_io import read_jsonl

# The labels under `data.update` in `results.json`.
ADDED = "new feedback"
REPEATED = "feedback that was already known"
SUPERSEDED = "feedback superseded by a correction"
REPLACED_RATINGS = "ratings replaced by a later one"
WITHOUT_USER = "new feedback without a user_id"


class CorrectionRow(TypedDict):
    """A row of `corrections.jsonl`: a user replaced their profile through `serve-policy`.

    Attributes:
        user_id: The user.
        timestamp: The time of their latest correction. Feedback that is dated earlier is superseded.
        applied: The hashes of their corrections.
        superseded: The content hashes of the records that they had then, which a log may repeat.
    """

    user_id: str | None
    timestamp: float | None
    applied: list[str]
    superseded: list[str]


class FeedbackMerger:
    """A run's feedback, to which new records are added.

    Args:
        feedback: The run's feedback.
        corrections: The run's corrections.

    Attributes:
        counts: The number of records by outcome.
        corrections: The corrections by user ID.
    """

    def __init__(self, feedback: Sequence[Feedback], corrections: Iterable[CorrectionRow] = ()) -> None:
        self.counts = Counter[str]()
        self.corrections = {row["user_id"]: row for row in corrections}
        self._records_by_user: dict[str | None, list[Feedback]] = {}
        for record in feedback:
            self._records_by_user.setdefault(record.user_id, []).append(record)
        self._added_records: list[Feedback] = []

    def add_feedback(self, feedback: Iterable[Feedback]) -> None:
        """Add records that may overlap the known ones. An undated one becomes its user's most recent."""
        new_records_by_user: dict[str | None, list[Feedback]] = {}
        for record in feedback:
            new_records_by_user.setdefault(record.user_id, []).append(record)
        self.counts[WITHOUT_USER] += len(new_records_by_user.pop(None, ()))
        for user_id, new_records in new_records_by_user.items():
            self._add_user_records(user_id, self._drop_superseded(user_id, new_records))

    def add_correction(self, correction: Feedback) -> None:
        """Replace all of a user's records by a stated profile, unless that was done before."""
        user_id = correction.user_id
        row = self.corrections.setdefault(
            user_id, CorrectionRow(user_id=user_id, timestamp=None, applied=[], superseded=[])
        )
        if compute_hash(correction) in row["applied"]:
            self.counts[REPEATED] += 1
            return
        remaining_records = [correction]
        superseded_hashes = set(row["superseded"])
        for record in self._records_by_user.get(user_id, ()):
            if correction.timestamp is not None and get_sort_time(record) > correction.timestamp:
                remaining_records.append(record)
            else:
                superseded_hashes.add(_hash_content(record))
                self.counts[SUPERSEDED] += 1
        row["timestamp"] = correction.timestamp
        row["applied"].append(compute_hash(correction))
        row["superseded"] = sorted(superseded_hashes)
        self._records_by_user[user_id] = remaining_records
        self._added_records.append(correction)

    def collect_feedback(self) -> tuple[list[Feedback], list[Feedback]]:
        """Return all records, and the added ones among them."""
        feedback = [record for records in self._records_by_user.values() for record in records]
        added_ids = {id(record) for record in self._added_records}  # Records are not hashable.
        added_records = [record for record in feedback if id(record) in added_ids]
        self.counts[ADDED] = len(added_records)
        return feedback, added_records

    def _drop_superseded(self, user_id: str | None, records: list[Feedback]) -> list[Feedback]:
        correction = self.corrections.get(user_id)
        if correction is None:
            return records
        superseded_hashes = set(correction["superseded"])
        remaining_records = []
        for record in records:
            is_earlier = record.timestamp is not None and record.timestamp < (correction["timestamp"] or 0)
            if not is_earlier and _hash_content(record) not in superseded_hashes:
                remaining_records.append(record)
        self.counts[SUPERSEDED] += len(records) - len(remaining_records)
        return remaining_records

    def _add_user_records(self, user_id: str | None, new_records: list[Feedback]) -> None:
        records = self._records_by_user.setdefault(user_id, [])
        content_hashes = {_hash_content(record) for record in records}
        dated_hashes = {(_hash_content(record), record.timestamp) for record in records}
        timestamps = [record.timestamp for record in records if record.timestamp is not None]
        latest_timestamp = max(timestamps, default=None)
        added_records = []
        for record in new_records:
            content_hash = _hash_content(record)
            is_undated = record.timestamp is None
            if (content_hash, record.timestamp) in dated_hashes or (
                is_undated and content_hash in content_hashes
            ):
                continue
            content_hashes.add(content_hash)
            dated_hashes.add((content_hash, record.timestamp))
            added_records.append(replace(record, timestamp=latest_timestamp) if is_undated else record)

        # A log repeats a user's profile in every row, with that row's timestamp.
        merged_records = [*records, *added_records]
        if any(map(is_profile, added_records)):
            merged_records = drop_repeated_profiles(merged_records)
        self.counts[REPEATED] += len(records) + len(new_records) - len(merged_records)
        records[:] = keep_latest(merged_records, _get_rating_identity)
        self.counts[REPLACED_RATINGS] += len(merged_records) - len(records)
        self._added_records += added_records


def read_corrections(run_directory: Path) -> list[CorrectionRow]:
    """Return the corrections that a run has applied."""
    return read_table(run_directory, CORRECTIONS_FILE) if (run_directory / CORRECTIONS_FILE).exists() else []


def read_posted_feedback(run_directory: Path) -> list[tuple[Feedback, bool]]:
    """Return each record that `serve-policy` stored in a run, and whether it is a correction.

    Raises:
        InputError: If a file is damaged.
    """
    posted = []
    for path in sorted((run_directory / VOTES_DIRECTORY).glob("*.jsonl")):
        for row in read_jsonl(path):
            is_correction = bool(row.pop(CORRECTION_KEY, False))
            posted += [(record, is_correction) for record in load_feedback([row])]
    return posted


def _hash_content(record: Feedback) -> str:
    """Hash a record without its timestamp, and without a rating's scale, which depends on the whole log."""
    return compute_hash({**record.to_dict(), "timestamp": None, "scale": None})


def _get_rating_identity(record: Feedback) -> object:
    """Return a key that is equal for the ratings of one response, and unique for any other record."""
    return compute_hash(record.prompt, record.response) if isinstance(record, Rating) else id(record)
