"""Keeps the users whom `forget` deleted out of a command's data."""

from itertools import chain
from pathlib import Path

from alignment.data.loading import FORGOTTEN_COUNT, CommandData
from reward.storage.forgotten_users import ForgottenUsers


def apply_deletion_record(data: CommandData, output_directory: str) -> None:
    """Call `remove_forgotten_users` with the users who were deleted from a command's `output_directory`."""
    remove_forgotten_users(data, ForgottenUsers.load(Path(output_directory)))


def remove_forgotten_users(data: CommandData, forgotten_users: ForgottenUsers) -> int:
    """Remove the feedback and prompts of forgotten users from `data`, and count them in `data.counts`.

    Returns:
        The number of removed records.
    """
    if not forgotten_users:
        return 0
    data.forgotten_users = forgotten_users
    records = [*data.feedback, *data.train, *data.held_out]
    user_ids = forgotten_users.select_members(item.user_id for item in chain(records, data.logged_queries))
    data.feedback = [record for record in data.feedback if record.user_id not in user_ids]
    data.train = [query for query in data.train if query.user_id not in user_ids]
    data.logged_queries = [query for query in data.logged_queries if query.user_id not in user_ids]
    indices = [index for index, query in enumerate(data.held_out) if query.user_id not in user_ids]
    data.held_out = [data.held_out[index] for index in indices]
    data.references = [data.references[index] for index in indices]
    if data.unsplit is not None:
        remove_forgotten_users(data.unsplit, forgotten_users)
    data.counts[FORGOTTEN_COUNT] = sum(record.user_id in user_ids for record in records)
    return data.counts[FORGOTTEN_COUNT]
