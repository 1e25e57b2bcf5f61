"""The order of feedback in time. A record with no timestamp is older than any record that has one."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from typing import Protocol

from reward.data.records import Feedback, Statement


class Timestamped(Protocol):
    """A record with an optional Unix time."""

    @property
    def timestamp(self) -> float | None:
        """The Unix time in seconds, if known."""


def get_sort_time(record: Timestamped) -> float:
    """Return the timestamp of `record`, or negative infinity if it has none."""
    return -math.inf if record.timestamp is None else record.timestamp


def sort_chronologically[T: Timestamped](records: Iterable[T]) -> list[T]:
    """Sort one user's records, oldest first.

    Args:
        records: The records in file order, which breaks ties. That order is reversed for each record type
            whose timestamps show that the file is newest-first.

    Returns:
        The sorted records.
    """
    records_by_type: dict[type, list[T]] = {}
    for record in records:
        records_by_type.setdefault(type(record), []).append(record)
    ordered_records: list[T] = []
    for group in records_by_type.values():
        ordered_records.extend(reversed(group) if _is_newest_first(group) else group)
    return sorted(ordered_records, key=get_sort_time)


def _is_newest_first(records: Sequence[Timestamped]) -> bool:
    timestamps = [record.timestamp for record in records if record.timestamp is not None]
    if not timestamps or timestamps[0] == timestamps[-1]:
        return False
    return all(earlier >= later for earlier, later in pairwise(timestamps))


def keep_latest[T: Timestamped](records: Sequence[T], get_key: Callable[[T], Hashable]) -> list[T]:
    """Drop every record that a more recent one with the same key replaces.

    Args:
        records: The records. Of two with equal timestamps, the later in this order is more recent.
        get_key: Returns a record's key.

    Returns:
        The remaining records, in their original order.
    """
    latest_indices: dict[Hashable, int] = {}
    for index, record in enumerate(records):
        key = get_key(record)
        latest_index = latest_indices.get(key, index)
        if get_sort_time(record) >= get_sort_time(records[latest_index]):
            latest_indices[key] = index
    return [records[index] for index in sorted(latest_indices.values())]


def drop_repeated_profiles[F: Feedback](records: Sequence[F]) -> list[F]:
    """Drop each profile that repeats its user's previous one, so that a profile dates from when it was set.

    A log repeats the profile in every row, which would make it more recent than every comment.

    Args:
        records: Feedback of any kind.

    Returns:
        The remaining records, in their original order.
    """
    profiles = {}
    for index, record in enumerate(records):
        if isinstance(record, Statement) and record.source == "profile":
            profiles[index] = record
    current_texts: dict[str | None, str] = {}
    repeated_indices = set()
    for index in sorted(profiles, key=lambda index: get_sort_time(profiles[index])):
        profile = profiles[index]
        if current_texts.get(profile.user_id) == profile.text:
            repeated_indices.add(index)
        current_texts[profile.user_id] = profile.text
    return [record for index, record in enumerate(records) if index not in repeated_indices]
