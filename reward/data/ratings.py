"""Parsing of ratings, and their conversion to pairs where a user rated several responses to one prompt."""

import math
import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from operator import attrgetter
from typing import Any, Protocol

from reward.data.chronology import Timestamped, keep_latest
from reward.data.rows import Row, is_missing_marker

RATING_COLUMNS = ("rating", "score", "thumbs", "label")
POSITIVE_THUMBS = ("true", "up", "thumbsup", "thumbup", "upvote", "like", "liked", "positive", "👍")
NEGATIVE_THUMBS = (
    "false",
    "down",
    "thumbsdown",
    "thumbdown",
    "downvote",
    "dislike",
    "disliked",
    "negative",
    "👎",
)
SCORE_BY_THUMB = {**dict.fromkeys(POSITIVE_THUMBS, 1.0), **dict.fromkeys(NEGATIVE_THUMBS, 0.0)}
# These words are ratings only in a rating column. Elsewhere they are comments.
SCORE_BY_WORD = {**SCORE_BY_THUMB, "yes": 1.0, "good": 1.0, "no": 0.0, "bad": 0.0}
MAX_RATING_CHARACTERS = 32
IGNORED_CHARACTERS_PATTERN = re.compile("[\\s_\\-\ufe0f\U0001f3fb-\U0001f3ff]")  # Includes emoji modifiers.
DECIMAL_COMMA_PATTERN = re.compile(r"[+-]?\d+,(?:\d{1,2}|\d{4,})|[+-]?0,\d+")  # 1,234 is ambiguous.
MAX_RESPONSES_PER_QUERY = 100  # The number of pairs is quadratic in the number of responses.


def find_rating(values: Row) -> Any:
    """Return the raw rating of a row or a message, or None if it has no rating column.

    Raises:
        ValueError: If several columns could be the rating.
    """
    if values.get("rating") is not None:
        return values["rating"]
    candidates = [name for name in RATING_COLUMNS if name in values]
    if "rating" in candidates:
        # In a table of mixed feedback, only the thumb columns have the same meaning.
        candidates = [name for name in ("thumbs", "label") if parse_thumb(values.get(name)) is not None]
    if len(candidates) > 1:
        raise ValueError(f"any of {', '.join(candidates)} could be the rating. Pass --columns rating=NAME")
    if candidates == ["thumbs"] and parse_thumb(values["thumbs"]) == 1:
        return True  # As a number, it would be the lowest rating of a file that also has stars.
    return values[candidates[0]] if candidates else None


def _normalize_word(value: object) -> str:
    return IGNORED_CHARACTERS_PATTERN.sub("", str(value)[:MAX_RATING_CHARACTERS].lower())


def parse_thumb(value: object) -> float | None:
    """Return 1 for a thumbs up or true, 0 for a thumbs down or false, a number's value, or else None."""
    if value is None:
        return None
    text = str(value).strip()
    return (
        float(text)
        if re.fullmatch(r"[+-]?\d{1,3}(?:\.\d+)?", text)
        else SCORE_BY_THUMB.get(_normalize_word(text))
    )


def is_thumb_word(value: object) -> bool:
    """Return whether a raw rating is a word, a boolean or an emoji, which belongs to no numeric scale."""
    return _normalize_word(value) in SCORE_BY_WORD


def infer_scale(scores: Collection[float]) -> tuple[float, float] | None:
    """Return the range of a source's numeric `scores`, or None if they could all be thumbs.

    The range is extended to include 1, at which most scales start or end.
    """
    if all(score in (0, 1) for score in scores):
        return None
    low = min(scores)
    high = max(1.0, *scores)
    return (0.0 if 0 <= low < 1 else min(low, 1.0)), high


def parse_rating(value: object) -> float | None:
    """Parse a rating.

    Args:
        value: A number, which may have a decimal comma, a boolean, a thumb, or a missing value such as `NA`.

    Returns:
        The score, or None for a missing value.

    Raises:
        ValueError: If `value` is none of these.
    """
    if value is None:
        return None
    text = str(value).strip()
    score = SCORE_BY_WORD.get(_normalize_word(text))
    if score is not None or is_missing_marker(text):
        return score
    try:
        score = float(text.replace(",", ".") if DECIMAL_COMMA_PATTERN.fullmatch(text) else text)
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise ValueError("a rating must be a finite number such as 4.5, true or false, or up or down")
    return score


class RatedResponse(Timestamped, Protocol):
    """A rating whose response is text, or a digest of text."""

    @property
    def response(self) -> Hashable:
        """The rated response."""

    @property
    def score(self) -> float:
        """The rating."""


@dataclass
class RatingGroup[R]:
    """The outcome of one user's ratings on one prompt.

    Attributes:
        replaced_count: The number of ratings that a later rating of the same response replaces.
        pairs: The higher and the lower rating of every two responses whose scores differ.
        tie_count: The number of other combinations, if there are pairs.
        singles: The ratings, if they give no pairs.
    """

    replaced_count: int
    pairs: list[tuple[R, R]] = field(default_factory=list)
    tie_count: int = 0
    singles: list[R] = field(default_factory=list)


def resolve_ratings[R: RatedResponse](ratings: Sequence[R]) -> RatingGroup[R]:
    """Convert one user's ratings on one prompt to pairs or to single ratings.

    Args:
        ratings: The ratings in file order. The latest rating of each response applies.

    Returns:
        Pairs if the scores differ and there are at most `MAX_RESPONSES_PER_QUERY`, or else single ratings.
    """
    if len(ratings) == 1:
        return RatingGroup(0, singles=list(ratings))
    latest_ratings = keep_latest(ratings, attrgetter("response"))
    group: RatingGroup[R] = RatingGroup(len(ratings) - len(latest_ratings))
    if len({rating.score for rating in latest_ratings}) == 1 or len(latest_ratings) > MAX_RESPONSES_PER_QUERY:
        group.singles = latest_ratings
        return group
    for higher, lower in combinations(sorted(latest_ratings, key=lambda rating: -rating.score), 2):
        if higher.score == lower.score:
            group.tie_count += 1
        else:
            group.pairs.append((higher, lower))
    return group
