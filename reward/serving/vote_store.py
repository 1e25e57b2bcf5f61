"""The feedback that clients post to the server, stored so that it survives a restart."""

import json
import time
from collections.abc import Sequence
from pathlib import Path

from reward.contract import Row
from reward.data import Feedback, load_feedback
from reward.data.records import Records
from reward.data.sources import describe_source
from reward.errors import InputError
from reward.hashing import compute_hash
from reward.serving.limits import check_field_lengths
from reward.storage.atomic_io import read_jsonl, write_jsonl


def parse_posted_feedback(rows: Sequence[Row], max_field_characters: int) -> Records[Feedback]:
    """Validate the rows of `POST /votes`.

    Args:
        rows: Rows in any layout that `load_feedback` reads.
        max_field_characters: The maximum length of a field.

    Returns:
        The records. Each has a `user_id`, and can be stored as JSON.

    Raises:
        InputError: If a row is invalid or too long.
    """
    check_field_lengths(rows, max_field_characters)
    try:
        feedback = load_feedback(rows)
    except InputError as error:
        raise InputError(str(error).replace(describe_source(rows), "`rows`", 1)) from None
    _check_storable(feedback)
    missing_id_count = sum(record.user_id is None for record in feedback)
    if missing_id_count:
        raise InputError(f"Each new vote needs a `user_id`, got {missing_id_count} without one.")
    return feedback


def _check_storable(feedback: Sequence[Feedback]) -> None:
    """Raise `InputError` if a record has no JSON form, as with NaN in the arguments of a tool call."""
    try:
        json.dumps([record.to_dict() for record in feedback], ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise InputError("A row has NaN, an infinity or an unpaired surrogate. Remove that value.") from None


class VoteStore:
    """A directory with one JSONL file for each request that had new feedback. It is not thread-safe.

    Args:
        directory: The directory, which is created by the first write.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._stored_hashes: set[str] = set()

    def load_feedback(self) -> list[Feedback]:
        """Return the stored records, oldest first. Call it before `save_feedback`.

        Raises:
            InputError: If a file is damaged.
        """
        rows = []
        for path in sorted(self.directory.glob("*.jsonl")):
            rows.extend(read_jsonl(path))
        if not rows:
            return []
        records_by_hash = self._select_new_records(load_feedback(rows))
        self._stored_hashes.update(records_by_hash)
        return list(records_by_hash.values())

    def save_feedback(self, feedback: Sequence[Feedback]) -> None:
        """Store the records that are not stored yet. If there are none, nothing is written."""
        records_by_hash = self._select_new_records(feedback)
        if not records_by_hash:
            return
        path = self.directory / f"{time.time_ns()}.jsonl"
        write_jsonl(path, (record.to_dict() for record in records_by_hash.values()))
        self._stored_hashes.update(records_by_hash)

    def _select_new_records(self, feedback: Sequence[Feedback]) -> dict[str, Feedback]:
        records_by_hash = {compute_hash(record): record for record in feedback}
        return {key: record for key, record in records_by_hash.items() if key not in self._stored_hashes}
