"""Loads an update's new logs and posted feedback, and merges them into the previous run's data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from alignment.config.arguments import DataArguments
from alignment.data.forgotten import remove_forgotten_users
from alignment.data.loading import CommandData, deduplicate_queries, load_votes, parse_column_mapping
from alignment.update.merging import CorrectionRow, FeedbackMerger, read_corrections, read_posted_feedback
from reward.data import Feedback, Query, list_user_ids, load_queries
from reward.data.statistics import DatasetStatistics
from reward.storage.forgotten_users import ForgottenUsers


@dataclass(frozen=True)
class MergedData:
    """The previous run's data with the new data.

    Attributes:
        data: All feedback and prompts, with their statistics.
        added_feedback: The records that the previous run did not have.
        corrections: The content of `corrections.jsonl`.
    """

    data: CommandData
    added_feedback: list[Feedback]
    corrections: list[CorrectionRow]


def merge_new_data(
    earlier: CommandData,
    run_directories: Sequence[Path],
    data_args: DataArguments,
    prompts_path: str | None,
    forgotten_users: ForgottenUsers,
) -> MergedData:
    """Add `--data`, `--prompts` and the feedback that `serve-policy` collected to the previous run's data.

    Args:
        earlier: The previous run's data, without forgotten users.
        run_directories: The previous run, then its ancestors. A server may still have been posting to one of
            those when its successor was trained.
        data_args: The data options. Without `data`, only the posted feedback is new.
        prompts_path: The value of `--prompts`.
        forgotten_users: The users to leave out.

    Raises:
        InputError: If a file is invalid.
    """
    logs = _load_logs(earlier, data_args, prompts_path, forgotten_users)
    corrections = [
        row for row in read_corrections(run_directories[0]) if row["user_id"] not in forgotten_users
    ]
    merger = FeedbackMerger(earlier.feedback, corrections)
    merger.add_feedback(logs.feedback)
    posted_count = 0
    for directory in reversed(run_directories):
        posted = [item for item in read_posted_feedback(directory) if item[0].user_id not in forgotten_users]
        posted_count += len(posted)
        _add_posted_feedback(merger, posted)

    feedback, added_feedback = merger.collect_feedback()
    earlier_user_ids = set(list_user_ids(earlier.feedback))
    added_user_ids = set(list_user_ids(added_feedback))
    update_counts = {
        "feedback in --data": len(logs.feedback),
        "feedback posted to serve-policy": posted_count,
        **merger.counts,
        "new users": len(added_user_ids - earlier_user_ids),
        "earlier users with new feedback": len(added_user_ids & earlier_user_ids),
        "earlier users without new feedback": len(earlier_user_ids - added_user_ids),
    }
    counts: dict[str, Any] = {**logs.counts, **DatasetStatistics(feedback).to_dict(), "update": update_counts}
    counts.pop("other_feedback", None)  # It describes only the new logs.
    queries = deduplicate_queries([*earlier.train, *added_feedback, *logs.train])
    return MergedData(
        CommandData(feedback, counts, queries), added_feedback, list(merger.corrections.values())
    )


def _load_logs(
    earlier: CommandData, data_args: DataArguments, prompts_path: str | None, forgotten_users: ForgottenUsers
) -> CommandData:
    logs = CommandData([], {})
    if data_args.data:
        logs = load_votes(replace(data_args, max_users=None), require_users=True, prompt_paths=[prompts_path])
    logs.train = list(logs.logged_queries)
    if prompts_path:
        logs.train += load_queries(prompts_path, parse_column_mapping(data_args))
    remove_forgotten_users(logs, forgotten_users)
    if data_args.max_users:
        _limit_users(logs, earlier.feedback, data_args.max_users)
    return logs


def _limit_users(logs: CommandData, earlier_feedback: Sequence[Query], max_users: int) -> None:
    """Keep every earlier user, and as many new ones as `max_users` leaves room for."""
    user_ids = set(list_user_ids(earlier_feedback))
    new_user_ids = [user_id for user_id in list_user_ids(logs.feedback) if user_id not in user_ids]
    user_ids.update(new_user_ids[: max(0, max_users - len(user_ids))])
    feedback = [record for record in logs.feedback if record.user_id in user_ids]
    logs.counts["votes_beyond_max_users"] = len(logs.feedback) - len(feedback)
    logs.feedback = feedback
    logs.train = [query for query in logs.train if query.user_id in user_ids]


def _add_posted_feedback(merger: FeedbackMerger, posted: Sequence[tuple[Feedback, bool]]) -> None:
    pending_records: list[Feedback] = []
    for record, is_correction in posted:
        if is_correction:
            merger.add_feedback(pending_records)
            merger.add_correction(record)
            pending_records = []
        else:
            pending_records.append(record)
    merger.add_feedback(pending_records)
