"""Statistics of a feedback dataset. They are computed from hashes, so no text stays in memory."""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import median
from typing import NamedTuple, TypedDict

from reward.chat import Chat, get_chat_identity
from reward.data.chronology import get_sort_time
from reward.data.comparisons import SKIP_REPLACED_RATING, SKIP_TIE
from reward.data.ratings import resolve_ratings
from reward.data.reactions import DerivedPair, ParsedItem, PendingRating
from reward.data.records import Preference, Query, Rating, Statement

LONG_EXAMPLE_CHARACTERS = 16_384  # About 4,096 tokens.

# The keys of `DatasetStatistics.kinds`, which are stored in `results.json`.
KIND_VOTE = "pairs from votes"
KIND_RATING_PAIR = "pairs from ratings"
KIND_RATING = "single ratings"
KIND_PERSONALIZED_PROMPT = "prompts with their own profile, history or checklist"
KIND_BY_PAIR_ORIGIN = {"edit": "pairs from edits", "regeneration": "pairs from regenerations"}
KIND_BY_STATEMENT_SOURCE = {
    "profile": "profiles",
    "comment": "comments",
    "follow_up": "follow-up messages",
    "conversation": "opening messages",
}


class HistoryLengthSummary(TypedDict, total=False):
    """The minimum, median and maximum number of preferences per user. Empty if there are no users."""

    fewest: int
    median: float
    most: int


class DatasetSummary(TypedDict):
    """The statistics that `personal-align check` saves under `data` in `results.json`.

    Attributes:
        votes: The number of preferences.
        users: The number of distinct user IDs with feedback of any kind.
        votes_without_user: The number of preferences with no user ID.
        votes_a_user: The distribution of preferences per user.
        duplicates: The number of preferences that repeat an earlier one.
        contradictions: The number of other preferences that reverse an earlier one of the same user.
        same_response_on_both_sides: The number of preferences where `chosen` equals `rejected`.
        with_an_empty_response: The number of preferences with a blank response.
        over_long: The number whose prompt and longer response exceed `LONG_EXAMPLE_CHARACTERS`.
        share_where_the_longer_won: Among pairs of unequal length, the fraction where `chosen` is longer.
    """

    votes: int
    users: int
    votes_without_user: int
    votes_a_user: HistoryLengthSummary
    duplicates: int
    contradictions: int
    same_response_on_both_sides: int
    with_an_empty_response: int
    over_long: int
    share_where_the_longer_won: float | None


class _TextDigest(NamedTuple):
    """What the statistics need to know about a response."""

    text_hash: int
    length: int
    is_blank: bool


class _QueryDigest(NamedTuple):
    user_id: str | None
    query_hash: int
    length: int


class _RatingDigest(NamedTuple):
    response: _TextDigest
    score: float
    timestamp: float | None


def _digest_text(text: str) -> _TextDigest:
    return _TextDigest(hash(text), len(text), not text or text.isspace())


class _PendingRatings:
    """Ratings grouped by query, and packed, because a log can have millions that must wait for its end."""

    # The user's index, the prompt's length, a `_TextDigest`, the score and the time.
    _LAYOUT = struct.Struct("=IIqI?dd")

    def __init__(self) -> None:
        self._packed_by_query: dict[int, bytearray] = {}
        self._index_by_user: dict[str | None, int] = {}

    def add_rating(self, query: _QueryDigest, rating: Rating) -> None:
        user_index = self._index_by_user.setdefault(query.user_id, len(self._index_by_user))
        response = _digest_text(rating.response)
        packed = self._LAYOUT.pack(user_index, query.length, *response, rating.score, get_sort_time(rating))
        self._packed_by_query.setdefault(query.query_hash, bytearray()).extend(packed)

    def iterate_groups(self) -> Iterator[tuple[_QueryDigest, list[_RatingDigest]]]:
        user_ids = list(self._index_by_user)
        for query_hash, packed in self._packed_by_query.items():
            user_index, prompt_length, *_ = self._LAYOUT.unpack_from(packed)
            ratings = []
            for _, _, text_hash, length, is_blank, score, time in self._LAYOUT.iter_unpack(packed):
                ratings.append(_RatingDigest(_TextDigest(text_hash, length, is_blank), score, time))
            yield _QueryDigest(user_ids[user_index], query_hash, prompt_length), ratings


class DatasetStatistics:
    """Computes the statistics of a feedback dataset in one pass.

    Args:
        items: Records, or the items that `stream_feedback` yields.

    Attributes:
        by_user: The number of pairs per user ID.
        records_by_user: The number of pairs, ratings and statements per user ID.
        kinds: The number of records of each kind. A repeated statement counts once.
        skipped: The number of skipped rows or comparisons, by reason.
        query_hashes: The hash of each distinct (user, prompt) pair.
    """

    def __init__(self, items: Iterable[ParsedItem]) -> None:
        self.by_user: Counter[str | None] = Counter()
        self.records_by_user: Counter[str | None] = Counter()
        self.kinds: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()
        self.query_hashes: set[int] = set()
        self._preference_hashes: set[int] = set()
        self._statement_hashes: set[int] = set()
        self._pending_ratings = _PendingRatings()
        self._last_prompt: Chat | None = None
        self._last_digest = _QueryDigest(None, 0, 0)
        self._duplicate_count = 0
        self._contradiction_count = 0
        self._identical_response_count = 0
        self._empty_response_count = 0
        self._long_example_count = 0
        self._chosen_longer_count = 0
        self._chosen_shorter_count = 0
        for item in items:
            self._count_item(item)
        for query, ratings in self._pending_ratings.iterate_groups():
            self._count_rating_group(query, ratings)

    def _count_item(self, item: ParsedItem) -> None:
        if isinstance(item, str):
            self.skipped[item] += 1
        elif isinstance(item, Statement):
            self._count_statement(item)
        elif isinstance(item, PendingRating):
            self._pending_ratings.add_rating(self._register_query(item.rating), item.rating)
        elif isinstance(item, DerivedPair):
            self._count_preference(item.preference, KIND_BY_PAIR_ORIGIN[item.origin])
        elif isinstance(item, Preference):
            self._count_preference(item, KIND_VOTE)
        else:
            self._register_query(item)
            if isinstance(item, Rating):
                self._count_record(item.user_id, KIND_RATING)
            elif item.columns:
                self.kinds[KIND_PERSONALIZED_PROMPT] += 1

    def _register_query(self, query: Query) -> _QueryDigest:
        # The consecutive records of one logged turn share their prompt object.
        if query.prompt is not self._last_prompt or query.user_id != self._last_digest.user_id:
            contents = get_chat_identity(query.prompt)
            self._last_prompt = query.prompt
            self._last_digest = _QueryDigest(
                query.user_id, hash((query.user_id, contents)), sum(map(len, contents))
            )
            self.query_hashes.add(self._last_digest.query_hash)
        return self._last_digest

    def _count_record(self, user_id: str | None, kind: str) -> None:
        self.records_by_user[user_id] += 1
        self.kinds[kind] += 1

    def _count_statement(self, statement: Statement) -> None:
        query_hash = (
            self._register_query(statement).query_hash if statement.prompt else hash(statement.user_id)
        )
        statement_hash = hash((query_hash, statement.source, statement.text, statement.response))
        if statement_hash not in self._statement_hashes:
            self._statement_hashes.add(statement_hash)
            self._count_record(statement.user_id, KIND_BY_STATEMENT_SOURCE[statement.source])

    def _count_rating_group(self, query: _QueryDigest, ratings: list[_RatingDigest]) -> None:
        group = resolve_ratings(ratings)
        for reason, count in ((SKIP_REPLACED_RATING, group.replaced_count), (SKIP_TIE, group.tie_count)):
            if count:
                self.skipped[reason] += count
        for _ in group.singles:
            self._count_record(query.user_id, KIND_RATING)
        for chosen, rejected in group.pairs:
            self._count_pair(query, chosen.response, rejected.response, KIND_RATING_PAIR)

    def _count_preference(self, preference: Preference, kind: str) -> None:
        query = self._register_query(preference)
        self._count_pair(query, _digest_text(preference.chosen), _digest_text(preference.rejected), kind)

    def _count_pair(self, query: _QueryDigest, chosen: _TextDigest, rejected: _TextDigest, kind: str) -> None:
        self._count_record(query.user_id, kind)
        self.by_user[query.user_id] += 1
        preference_hash = hash((query.query_hash, chosen, rejected))
        if preference_hash in self._preference_hashes:
            self._duplicate_count += 1
        elif hash((query.query_hash, rejected, chosen)) in self._preference_hashes:
            self._contradiction_count += 1
        self._preference_hashes.add(preference_hash)

        if chosen == rejected:
            self._identical_response_count += 1
        if chosen.is_blank or rejected.is_blank:
            self._empty_response_count += 1
        if query.length + max(chosen.length, rejected.length) > LONG_EXAMPLE_CHARACTERS:
            self._long_example_count += 1
        if chosen.length > rejected.length:
            self._chosen_longer_count += 1
        elif chosen.length < rejected.length:
            self._chosen_shorter_count += 1

    def to_dict(self) -> DatasetSummary:
        """Return the statistics, with the keys of `results.json`."""
        history_lengths = [count for user_id, count in self.by_user.items() if user_id is not None]
        unequal_length_count = self._chosen_longer_count + self._chosen_shorter_count
        chosen_longer_rate = None
        if unequal_length_count:
            chosen_longer_rate = round(self._chosen_longer_count / unequal_length_count, 3)
        return {
            "votes": self.by_user.total(),
            "users": len(self.records_by_user.keys() - {None}),
            "votes_without_user": self.by_user[None],
            "votes_a_user": _summarize_history_lengths(history_lengths),
            "duplicates": self._duplicate_count,
            "contradictions": self._contradiction_count,
            "same_response_on_both_sides": self._identical_response_count,
            "with_an_empty_response": self._empty_response_count,
            "over_long": self._long_example_count,
            "share_where_the_longer_won": chosen_longer_rate,
        }


def _summarize_history_lengths(lengths: list[int]) -> HistoryLengthSummary:
    if not lengths:
        return {}
    return {"fewest": min(lengths), "median": median(lengths), "most": max(lengths)}
