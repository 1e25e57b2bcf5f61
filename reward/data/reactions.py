"""Parsing of a user's reactions to one response: a rating, a comment, an edit, or a regeneration."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from reward.chat import Chat
from reward.data import fields
from reward.data.comparisons import SKIP_IDENTICAL_RESPONSES
from reward.data.encoded_cells import decode_literal
from reward.data.ratings import find_rating, is_thumb_word, parse_rating, parse_thumb
from reward.data.records import Feedback, Preference, Query, Rating, Statement
from reward.data.rows import Row, is_missing_marker
from reward.json_numbers import restore_numbers

PairOrigin = Literal["edit", "regeneration"]

COMMENT_COLUMNS = ("feedback", "comment")
DISCARDED_RESPONSE_COLUMNS = ("regenerated_from", "regenerations")
ENCODED_LIST_PATTERN = re.compile(r"""\[\s*(?:["'{].*["'}]\s*)?\]""", re.DOTALL)
REACTION_COLUMNS = frozenset(
    ("rating", "score", "thumbs", "label", "edit", *COMMENT_COLUMNS, *DISCARDED_RESPONSE_COLUMNS)
)


class PendingRating(NamedTuple):
    """A rating that becomes part of a pair if its user rated another response to the prompt differently.

    Attributes:
        rating: The rating, without its `scale`.
        is_thumb: Whether the source had a word or a boolean, and not a number.
    """

    rating: Rating
    is_thumb: bool


class DerivedPair(NamedTuple):
    """A pair that follows from an action of the user other than a vote."""

    preference: Preference
    origin: PairOrigin


# What a row yields. A `Query` is the prompt of a logged turn, and a string is a skip reason.
ParsedItem = Feedback | PendingRating | DerivedPair | Query | str


class Turn(NamedTuple):
    """A response that a user saw."""

    user_id: str | None
    prompt: Chat
    response: str
    timestamp: float | None


def has_reaction(values: Row) -> bool:
    """Return whether a row or a message has a value in any of `REACTION_COLUMNS`."""
    return any(values[name] not in (None, "") for name in REACTION_COLUMNS.intersection(values))


def parse_reactions(turn: Turn, values: Row) -> Iterator[ParsedItem]:
    """Parse the reactions to one response.

    Args:
        turn: The response.
        values: A row or a message, with any of `REACTION_COLUMNS`.

    Yields:
        Each reaction, or the reason that it is skipped.

    Raises:
        ValueError: If a reaction is invalid.
    """
    raw_rating = find_rating(values)
    score = parse_rating(raw_rating)
    for name in COMMENT_COLUMNS:
        comment_rating, text = parse_comment(values.get(name), name)
        if score is None and comment_rating is not None:
            raw_rating = comment_rating
            score = parse_rating(raw_rating)
        if text:
            yield Statement(turn.user_id, turn.prompt, text, "comment", turn.response, turn.timestamp)
    if score is not None:
        rating = Rating(turn.user_id, turn.prompt, turn.response, score, turn.timestamp)
        yield PendingRating(rating, is_thumb_word(raw_rating))

    if edit := parse_statement_text(values.get("edit"), "edit"):
        yield derive_pair(turn, edit, turn.response, "edit")
    for name in DISCARDED_RESPONSE_COLUMNS:
        if values.get(name):
            for response in _parse_discarded_responses(values[name], name):
                yield derive_pair(turn, turn.response, response, "regeneration")


def _parse_discarded_responses(value: Any, name: str) -> list[str]:
    """Return the responses in a column that may instead count the regenerations, or be CSV text."""
    if isinstance(value, str):
        if is_missing_marker(value) or parse_thumb(value) is not None:
            return []
        if ENCODED_LIST_PATTERN.fullmatch(value.strip()):
            value = decode_literal(value, name)
    responses = []
    for response in value if isinstance(value, list) else [value]:
        if not isinstance(restore_numbers(response), int | float):
            responses.append(fields.parse_response({name: response}, name))
    return responses


def parse_comment(value: Any, name: str) -> tuple[object, str]:
    """Parse a comment column, in which some logs record a thumb, or an object with a rating and a comment.

    Args:
        value: The column's value.
        name: The column, for error messages.

    Returns:
        The raw rating or None, and the comment or an empty string.

    Raises:
        ValueError: If `value` is invalid.
    """
    if value is None:
        return None, ""
    if isinstance(value, Mapping):
        text = parse_statement_text(value.get("comment") or value.get("text"), name)
        return find_rating(value), text
    if parse_thumb(value) is not None:
        return value, ""
    return None, parse_statement_text(value, name)


def derive_pair(turn: Turn, chosen: str, rejected: str, origin: PairOrigin) -> DerivedPair | str:
    """Return a pair on the prompt of `turn`, or a skip reason if the responses have the same text."""
    if chosen.strip() == rejected.strip():
        return SKIP_IDENTICAL_RESPONSES
    return DerivedPair(Preference(turn.user_id, turn.prompt, chosen, rejected, turn.timestamp), origin)


def parse_statement_text(value: Any, name: str) -> str:
    """Parse a column of the user's own words.

    Args:
        value: Text, a list of texts, a mapping of labels to texts, or a missing value.
        name: The column, for error messages.

    Returns:
        The stripped text, with one line per item. Empty for a missing value.

    Raises:
        ValueError: If `value` has another type, or is not valid Unicode.
    """
    if isinstance(value, str):
        text = value.strip()
        fields.check_unicode(text, name)
        return "" if is_missing_marker(text) else text
    if value is None or value is False or value != value:  # NaN is not equal to itself.
        return ""
    if isinstance(value, list):
        return "\n".join(filter(None, [parse_statement_text(item, name) for item in value]))
    if isinstance(value, Mapping) and name == "profile":
        return "\n".join(f"{label}: {item}" for label, item in value.items() if item not in (None, ""))
    raise ValueError(f"`{name}` must be text, got {type(value).__name__}")
