"""Train/test splits and cross-validation folds. They depend on hashes, not on a seed or the row order."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from reward.data.conversations import list_conversation_keys
from reward.data.records import Feedback, Query
from reward.errors import InputError
from reward.hashing import compute_hash

SplitBy = Literal["auto", "user", "prompt", "both"]


class Fold(NamedTuple):
    """One cross-validation fold, as boolean masks over the records.

    Attributes:
        train_mask: The training records.
        test_mask: The held-out records.
        target_mask: The held-out records to evaluate. The other held-out records are only their users'
            history.
    """

    train_mask: np.ndarray
    test_mask: np.ndarray
    target_mask: np.ndarray


def list_user_ids(records: Sequence[Query], max_count: int | None = None) -> list[str]:
    """List the distinct user IDs.

    Args:
        records: The records. Those with no `user_id` are ignored.
        max_count: The maximum number of IDs to return. None returns all.

    Returns:
        The IDs, ordered by hash.
    """
    user_ids = {record.user_id for record in records if record.user_id is not None}
    return sorted(user_ids, key=compute_hash)[:max_count]


def split_by_user[Q: Query](records: Sequence[Q], size: float) -> tuple[list[Q], list[Q]]:
    """Hold out all records of some users.

    Args:
        records: The records to split.
        size: The users to hold out: a fraction if below 1, otherwise a count.

    Returns:
        The training records and the test records.

    Raises:
        InputError: If either split would be empty.
    """
    user_ids = [record.user_id for record in records]
    return _split_by_group(records, user_ids, list_user_ids(records), size, "users")


def split_by_prompt[Q: Query](records: Sequence[Q], size: float) -> tuple[list[Q], list[Q]]:
    """Hold out some prompts, for all users and with all turns of their conversations.

    Args:
        records: The records to split. Stated profiles are never held out.
        size: The prompts to hold out: a fraction if below 1, otherwise a count.

    Returns:
        The training records and the test records.

    Raises:
        InputError: If either split would be empty.
    """
    prompt_keys = list_conversation_keys(records)
    ordered_keys = sorted(set(prompt_keys) - {None}, key=compute_hash)
    return _split_by_group(records, prompt_keys, ordered_keys, size, "prompts")


def split_by_time[F: Feedback](votes: Sequence[F], size: float) -> tuple[list[F], list[F]]:
    """Hold out the prompts with the most recent votes.

    Args:
        votes: The feedback to split. Stated profiles are never held out.
        size: The prompts to hold out: a fraction if below 1, otherwise a count.

    Returns:
        The training records and the test records.

    Raises:
        InputError: If a record has no timestamp, or either split would be empty.
    """
    prompt_keys = list_conversation_keys(votes)
    last_timestamps: dict[str, float] = {}
    for vote, prompt_key in zip(votes, prompt_keys, strict=True):
        if prompt_key is None:
            continue
        if vote.timestamp is None:
            raise InputError(
                "A split by time needs a `timestamp` on every vote, got None. "
                "Add the column, or split by prompt or by user."
            )
        last_timestamps[prompt_key] = max(vote.timestamp, last_timestamps.get(prompt_key, -math.inf))
    ordered_keys = sorted(last_timestamps, key=lambda key: (-last_timestamps[key], key))
    return _split_by_group(votes, prompt_keys, ordered_keys, size, "prompts")


def _split_by_group[Q: Query](
    records: Sequence[Q],
    record_groups: Sequence[Hashable],
    ordered_groups: Sequence[Hashable],
    size: float,
    group_name: str,
) -> tuple[list[Q], list[Q]]:
    """Hold out the records whose group is among the first `size` of `ordered_groups`."""
    group_count = len(ordered_groups)
    test_group_count = max(1, round(size * group_count)) if size < 1 else int(size)
    if size <= 0 or test_group_count >= group_count:
        raise InputError(
            f"Cannot hold out {size:g} of {group_count} {group_name}. "
            "Choose a size that leaves at least one in both the training split and the test split."
        )
    test_groups = set(ordered_groups[:test_group_count])
    train_records = []
    test_records = []
    for record, group in zip(records, record_groups, strict=True):
        if group in test_groups:
            test_records.append(record)
        else:
            train_records.append(record)
    return train_records, test_records


def create_folds(records: Sequence[Query], fold_count: int, by: SplitBy = "auto") -> Iterator[Fold]:
    """Create grouped cross-validation folds.

    Args:
        records: The records to split.
        fold_count: The maximum number of groups of users or of prompts.
        by: What to hold out. `auto` is `user` if there are several users, otherwise `prompt`. `both` holds
            out each group of users with each group of prompts.

    Yields:
        Each fold that has both training records and targets.

    Raises:
        InputError: If there are fewer than two users or prompts to split.
    """
    has_multiple_users = len(list_user_ids(records, max_count=2)) > 1
    prompt_keys = list_conversation_keys(records)
    if by == "prompt" or (by == "auto" and not has_multiple_users):
        for prompt_mask in _create_group_masks(prompt_keys, fold_count, "prompts"):
            yield Fold(~prompt_mask, prompt_mask, prompt_mask)
        return

    has_prompt = np.array([key is not None for key in prompt_keys])
    user_masks = _create_group_masks([record.user_id for record in records], fold_count, "users")
    for user_mask in user_masks:
        target_filters = (
            _create_group_masks(prompt_keys, fold_count, "prompts") if by == "both" else [user_mask]
        )
        for target_filter in target_filters:
            train_mask = ~user_mask & ~target_filter
            target_mask = user_mask & target_filter & has_prompt
            if target_mask.any() and train_mask.any():
                yield Fold(train_mask, user_mask, target_mask)


def _create_group_masks(keys: Sequence[str | None], fold_count: int, group_name: str) -> list[np.ndarray]:
    """Assign the distinct keys to folds round-robin, in hash order. A key of None is in no fold."""
    ordered_keys = sorted(set(keys) - {None}, key=compute_hash)
    if len(ordered_keys) < 2:
        raise InputError(
            f"Cannot hold out any of {len(ordered_keys)} {group_name}: cross-validation needs at least 2."
        )
    fold_by_key = {key: rank % fold_count for rank, key in enumerate(ordered_keys)}
    fold_indices = np.array([fold_by_key.get(key, -1) for key in keys])
    return [fold_indices == fold_index for fold_index in range(min(fold_count, len(ordered_keys)))]
