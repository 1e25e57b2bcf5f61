"""The most recent feedback of a history."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from reward.chat import get_chat_identity
from reward.data.chronology import drop_repeated_profiles, get_sort_time, keep_latest
from reward.data.records import Feedback, Preference, Rating, Statement, select_preferences
from reward.hashing import compute_hash


@dataclass(frozen=True)
class PreferenceWindow:
    """The most recent feedback of a history, oldest first. It is falsy when it has none.

    Attributes:
        items: The pairs.
        key: A hash of the feedback, without user IDs and timestamps.
        cut: Whether older feedback was truncated.
        ratings: The single ratings. A response that was rated twice has its latest rating.
        statements: The statements, with at most one `profile`, the latest. Those whose source is
            `conversation` are included only if there is no pair, rating, profile or comment.
    """

    items: tuple[Preference, ...] = field(repr=False)
    key: str
    cut: bool
    ratings: tuple[Rating, ...] = field(default=(), repr=False)
    statements: tuple[Statement, ...] = field(default=(), repr=False)

    @classmethod
    def from_latest(cls, feedback: Sequence[Feedback], max_length: int) -> PreferenceWindow:
        """Create a window of the most recent feedback.

        Args:
            feedback: The history. It is sorted by timestamp, and records with none are the oldest.
            max_length: The maximum number of pairs, of ratings, and of statements from each source.

        Returns:
            The window.
        """
        records = sorted(feedback, key=get_sort_time)
        all_pairs = select_preferences(records)
        all_ratings = keep_latest(
            [record for record in records if isinstance(record, Rating)], _get_rating_key
        )
        all_statements = _select_statements(records)

        items = tuple(all_pairs[-max_length:])
        ratings = tuple(all_ratings[-max_length:])
        statements = _truncate_each_source(all_statements, max_length)
        cut = max(len(all_pairs), len(all_ratings)) > max_length or len(statements) < len(all_statements)

        key = compute_hash([(item.prompt, item.chosen, item.rejected) for item in items])
        if ratings or statements:
            rating_hashes = [rating.content_hash for rating in ratings]
            key = compute_hash(key, rating_hashes, [statement.content_hash for statement in statements])
        return cls(items, key, cut, ratings, statements)

    @property
    def feedback(self) -> list[Feedback]:
        """The records of every kind, oldest first."""
        records: list[Feedback] = [*self.items, *self.ratings, *self.statements]
        return sorted(records, key=get_sort_time)

    def __bool__(self) -> bool:
        return bool(self.items or self.ratings or self.statements)


def _get_rating_key(rating: Rating) -> tuple[object, ...]:
    return rating.user_id, get_chat_identity(rating.prompt), rating.response


def _get_statement_key(statement: Statement) -> tuple[object, ...]:
    if statement.source == "profile":
        return (statement.source,)
    return statement.source, get_chat_identity(statement.prompt), statement.response, statement.text


def _select_statements(records: Sequence[Feedback]) -> list[Statement]:
    statements = [record for record in records if isinstance(record, Statement)]
    has_explicit_feedback = len(statements) < len(records) or any(
        statement.source in ("profile", "comment") for statement in statements
    )
    if has_explicit_feedback:
        statements = [statement for statement in statements if statement.source != "conversation"]
    return keep_latest(drop_repeated_profiles(statements), _get_statement_key)


def _truncate_each_source(statements: Sequence[Statement], max_length: int) -> tuple[Statement, ...]:
    """Keep the latest statements of each source, so that many follow-ups cannot displace one comment."""
    counts: Counter[str] = Counter()
    kept_statements = []
    for statement in reversed(statements):
        counts[statement.source] += 1
        if counts[statement.source] <= max_length:
            kept_statements.append(statement)
    return tuple(reversed(kept_statements))


EMPTY_WINDOW = PreferenceWindow.from_latest((), max_length=1)
