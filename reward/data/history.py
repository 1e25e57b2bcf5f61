"""The feedback history that a profile or checklist is written from.

To prevent label leakage, the history for a prompt never includes the feedback on that prompt, nor on a later
turn of its conversation.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

from reward.chat import Chat, get_prompt_key
from reward.data.chronology import sort_chronologically
from reward.data.conversations import select_earlier_turns
from reward.data.history_folds import HistoryFolds
from reward.data.loading import load_feedback
from reward.data.records import Feedback, Preference, Statement, is_profile
from reward.data.user_id_guard import UnknownUsersError, UserIdGuard
from reward.data.window import EMPTY_WINDOW, PreferenceWindow
from reward.errors import InputError
from reward.hashing import compute_hash

__all__ = ["EMPTY_WINDOW", "PreferenceHistory", "PreferenceWindow", "UnknownUsersError", "sample_population"]

MAX_POPULATION_PREFERENCES_PER_PROMPT = 3
MAX_ROW_HISTORY_LENGTH = 10_000


def sample_population[F: Feedback](preferences: Iterable[F], size: int) -> list[F]:
    """Sample deterministically, round-robin over users with one prompt each, so that no user dominates.

    Args:
        preferences: The feedback of all users. Statements are private to a user, and are never sampled.
        size: The maximum number of records to return.

    Returns:
        The sample.
    """
    groups_by_user: dict[str | None, dict[str, list[F]]] = defaultdict(lambda: defaultdict(list))
    for preference in preferences:
        if isinstance(preference, Statement):
            continue
        group_hash = compute_hash(preference.user_id, get_prompt_key(preference.prompt))
        groups_by_user[preference.user_id][group_hash].append(preference)

    group_by_rank: dict[tuple[int, str], list[F]] = {}
    for groups in groups_by_user.values():
        for round_index, group_hash in enumerate(sorted(groups)):
            group_by_rank[round_index, group_hash] = groups[group_hash]

    sample = []
    for rank in sorted(group_by_rank):
        sample.extend(group_by_rank[rank][:MAX_POPULATION_PREFERENCES_PER_PROMPT])
    return sample[:size]


class _UserIndex:
    """What `PreferenceHistory.add` needs to know about one user's feedback, in constant time per record."""

    def __init__(self, records: Sequence[Feedback]) -> None:
        self.hashes: set[str] = set()
        self.latest_timestamp: float | None = None
        self._profile_text: str | None = None
        for record in sort_chronologically(records):
            self.register(record, compute_hash(record))

    def is_new(self, record: Feedback, record_hash: str) -> bool:
        if isinstance(record, Statement) and is_profile(record) and record.timestamp is None:
            return record.text != self._profile_text  # A user may return to an earlier profile.
        return record_hash not in self.hashes

    def register(self, record: Feedback, record_hash: str) -> None:
        self.hashes.add(record_hash)
        if isinstance(record, Statement) and is_profile(record):
            self._profile_text = record.text
        if record.timestamp is not None:
            self.latest_timestamp = max(record.timestamp, self.latest_timestamp or record.timestamp)


class PreferenceHistory:
    """The feedback histories of all users, and a sample that represents the population.

    Args:
        votes: The feedback of all users, of any kind.
        max_votes: The maximum number of records of each kind in a user's window. The most recent are used.
        population_size: The maximum size of the population sample.
        folds: The number of folds per history (see `HistoryFolds`).
        population: The feedback that the population is sampled from. Defaults to `votes`.

    Attributes:
        feedback: All records.
        votes: The pairs among them.
        feedback_by_user: The records of each user ID.
        by_user: The pairs of each user ID. A user who has only other feedback has an empty list.
    """

    def __init__(
        self,
        votes: Sequence[Feedback],
        max_votes: int = 64,
        population_size: int = 128,
        folds: int = 2,
        population: Sequence[Feedback] | None = None,
    ) -> None:
        self.max_per_user = max_votes
        self.folds = folds
        self.feedback: list[Feedback] = []
        self.votes: list[Preference] = []
        self.feedback_by_user: dict[str, list[Feedback]] = {}
        self.by_user: dict[str, list[Preference]] = {}
        self._folds_by_user: dict[str, HistoryFolds] = {}
        self._index_by_user: dict[str, _UserIndex] = {}
        self._user_id_guard = UserIdGuard()
        for record in votes:
            self._append_record(record)
        self._initial_count = len(self.feedback)
        self._initial_key: str | None = None
        self._additions_key: str | None = None
        sample = sample_population(votes if population is None else population, population_size)
        self._population_folds = HistoryFolds(sample, population_size, folds, is_population=True)

    @property
    def key(self) -> str:
        """A hash of the feedback, the population sample and the window settings."""
        if self._initial_key is None:
            hashes = [compute_hash(record) for record in self.feedback[: self._initial_count]]
            population = self._population_folds.records
            self._initial_key = compute_hash(hashes, population, self.max_per_user, self.folds)
        if self._additions_key is None:
            return self._initial_key
        return compute_hash(self._initial_key, self._additions_key)

    def add(self, feedback: Iterable[Feedback]) -> list[Feedback]:
        """Add feedback to its users' histories. The population sample does not change.

        Args:
            feedback: The new records. Duplicates, and those with no `user_id`, are ignored. A record with no
                timestamp becomes its user's most recent.

        Returns:
            The records that were added.
        """
        added_records = []
        for record in feedback:
            if record.user_id is None:
                continue
            if record.user_id not in self._index_by_user:
                self._index_by_user[record.user_id] = _UserIndex(
                    self.feedback_by_user.get(record.user_id, ())
                )
            index = self._index_by_user[record.user_id]
            record_hash = compute_hash(record)
            if not index.is_new(record, record_hash):
                continue
            index.register(record, record_hash)
            is_undated = record.timestamp is None
            self._append_record(replace(record, timestamp=index.latest_timestamp) if is_undated else record)
            self._additions_key = compute_hash(self._additions_key, record_hash)
            added_records.append(record)
        return added_records

    def _append_record(self, record: Feedback) -> None:
        self.feedback.append(record)
        if isinstance(record, Preference):
            self.votes.append(record)
        if record.user_id is None:
            return
        self.feedback_by_user.setdefault(record.user_id, []).append(record)
        user_votes = self.by_user.setdefault(record.user_id, [])
        if isinstance(record, Preference):
            user_votes.append(record)
        self._folds_by_user.pop(record.user_id, None)

    def get_user_history(self, user_id: str | None, prompt: Chat | None = None) -> PreferenceWindow:
        """Return the feedback of a user that may be used for a prompt.

        Args:
            user_id: The user.
            prompt: The prompt. None stands for an unseen prompt.

        Returns:
            The window, which is empty for an unknown user.
        """
        if user_id is None or user_id not in self.feedback_by_user:
            return EMPTY_WINDOW
        if user_id not in self._folds_by_user:
            records = sort_chronologically(self.feedback_by_user[user_id])
            self._folds_by_user[user_id] = HistoryFolds(records, self.max_per_user, self.folds)
        return self._folds_by_user[user_id].get_window(prompt)

    def get_population_history(self, prompt: Chat | None = None) -> PreferenceWindow:
        """Return the part of the population sample that may be used for `prompt`, or all of it for None."""
        return self._population_folds.get_window(prompt)

    def get_row_history(self, row_history: Any, user_id: str | None, prompt: Chat) -> PreferenceWindow:
        """Return the feedback that may be used for a row.

        Args:
            row_history: The value of the row's `history` column: rows or records of any kind of feedback.
            user_id: The row's user, whose history is used if `row_history` is None or empty.
            prompt: The row's prompt.

        Returns:
            The window, without the feedback on `prompt`.

        Raises:
            InputError: If `row_history` is invalid, or longer than `MAX_ROW_HISTORY_LENGTH`.
        """
        if row_history is None or (isinstance(row_history, Sized) and len(row_history) == 0):
            return self.get_user_history(user_id, prompt)
        if isinstance(row_history, str | bytes | Mapping) or not isinstance(row_history, Sized):
            raise InputError(
                "`history` must be a list of votes or other feedback, such as rows with `prompt`, `chosen` "
                f"and `rejected`, got {type(row_history).__name__}"
            )
        if len(row_history) > MAX_ROW_HISTORY_LENGTH:
            raise InputError(
                f"`history` may have at most {MAX_ROW_HISTORY_LENGTH:,} votes, got {len(row_history):,}. "
                "Pass a longer history to the reward's constructor"
            )
        prompt_key = get_prompt_key(prompt)
        allowed_records = []
        conversation_records = []
        for record in sort_chronologically(load_feedback(row_history)):  # type: ignore[arg-type]
            if is_profile(record) or get_prompt_key(record.prompt) != prompt_key:
                allowed_records.append(record)
            else:
                conversation_records.append(record)
        allowed_records += select_earlier_turns(conversation_records, prompt)
        return PreferenceWindow.from_latest(allowed_records, self.max_per_user)

    def validate_user_ids(
        self, user_ids: Iterable[str | None], has_match: bool, is_full_dataset: bool
    ) -> None:
        """Check that the `user_id` column matches some user in the history (see `UserIdGuard`).

        Args:
            user_ids: The user IDs of the batch's rows that have no history, profile or checklist.
            has_match: Whether any row of the batch has a known user or a history.
            is_full_dataset: Whether the batch is the whole dataset.

        Raises:
            UnknownUsersError: If the column appears to match no user.
        """
        unknown_user_ids = {user_id for user_id in user_ids if user_id and user_id not in self.by_user}
        self._user_id_guard.check_batch(len(unknown_user_ids), len(self.by_user), has_match, is_full_dataset)
