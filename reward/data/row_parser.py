"""Parsing of one raw row, in any supported layout."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from reward.data import fields
from reward.data.chat_logs import parse_chat_log
from reward.data.comparisons import SKIP_NON_TEXT_CONTENT, SKIP_UNRATED
from reward.data.encoded_cells import check_no_chat_template
from reward.data.formats import FORMAT_BY_COLUMN, standardize_row
from reward.data.layouts import add_row_context, convert_layout, split_last_turn
from reward.data.message_items import has_media
from reward.data.messages import parse_messages
from reward.data.reactions import (
    COMMENT_COLUMNS,
    DerivedPair,
    ParsedItem,
    PendingRating,
    Turn,
    has_reaction,
    parse_comment,
    parse_reactions,
    parse_statement_text,
)
from reward.data.records import PERSONALIZATION_COLUMNS, Preference, Query, Response, Statement
from reward.data.rows import Row
from reward.data.serialization import parse_serialized_feedback
from reward.data.timestamps import ExcelSerialConverter, parse_timestamp
from reward.json_numbers import restore_numbers

# With any other column, a row that has no response may have one under another name.
PROFILE_ROW_COLUMNS = {"user_id", "custom_instructions", "timestamp", "prompt", "system", "tools"}.union(
    PERSONALIZATION_COLUMNS
)
# The columns that are part of a `Query` or a `Response`, and so are not in its `columns`.
QUERY_COLUMNS = ("user_id", "prompt", "response", "messages", "tools")


class FeedbackRowParser:
    """Parses the rows of one source.

    Args:
        read_statements: Whether to read the `profile` column, and the comment columns of a pair.
    """

    def __init__(self, read_statements: bool = True) -> None:
        self._read_statements = read_statements
        self._excel_serials = ExcelSerialConverter()

    def parse_row(self, raw_row: Row) -> Iterator[ParsedItem]:
        """Parse one row.

        Args:
            raw_row: The row, with normalized column names.

        Yields:
            Its feedback, the prompts of its logged turns, and skip reasons.

        Raises:
            ValueError: If the row is invalid.
        """
        if raw_row.get("feedback_kind"):
            yield parse_serialized_feedback(raw_row)
            return
        row = convert_layout(raw_row)
        user_id = fields.parse_user_id(row.get("user_id"))
        if "timestamp" in row:
            row["timestamp"] = self._excel_serials.convert(row["timestamp"])
        timestamp = parse_timestamp(row.get("timestamp"))

        profile = parse_statement_text(row.get("profile"), "profile") if self._read_statements else ""
        if profile:
            yield Statement(user_id, [], profile, "profile", "", timestamp)
        columns = _get_personalization_columns(row, user_id, profile) if self._read_statements else {}
        items = self._parse_content(row, user_id, timestamp, has_columns=bool(columns))
        yield from (_attach_columns(item, columns) for item in items) if columns else items

    def _parse_content(
        self, row: Row, user_id: str | None, timestamp: float | None, has_columns: bool
    ) -> Iterable[ParsedItem]:
        if has_media(row):
            return [SKIP_NON_TEXT_CONTENT]
        if "messages" in row:
            return parse_chat_log(row, user_id, timestamp)
        if (has_columns or row.get("profile")) and _has_no_response(row):
            if not row.get("prompt"):
                return []
            return [Query(user_id, add_row_context(fields.parse_prompt(row["prompt"]), row))]
        if ("response" in row or "rating" in row) and not _is_comparison_row(row):
            return _parse_single_response(row, user_id, timestamp)
        return self._parse_comparisons(row)

    def _parse_comparisons(self, row: Row) -> Iterator[ParsedItem]:
        for comparison in standardize_row(row):
            if isinstance(comparison, str):
                yield comparison
                continue
            check_no_chat_template(comparison)
            pair = Preference(
                user_id=fields.parse_user_id(comparison.get("user_id")),
                prompt=add_row_context(
                    fields.parse_prompt(fields.get_required_value(comparison, "prompt")), row
                ),
                chosen=fields.parse_response(comparison, "chosen"),
                rejected=fields.parse_response(comparison, "rejected"),
                timestamp=parse_timestamp(comparison.get("timestamp")),
            )
            yield pair
            for name in COMMENT_COLUMNS if self._read_statements else ():
                _, text = parse_comment(row.get(name), name)
                if text:
                    yield Statement(pair.user_id, pair.prompt, text, "comment", "", pair.timestamp)


def _get_personalization_columns(row: Row, user_id: str | None, profile: str) -> dict[str, Any]:
    """Return the columns that replace the user's feedback for this row, as they do in a reward's dataset."""
    columns: dict[str, Any] = {}
    if profile and user_id is None:
        columns["profile"] = profile
    if isinstance(row.get("history"), list) and row["history"]:
        columns["history"] = row["history"]
    if isinstance(row.get("checklist"), list) and row["checklist"]:
        columns["checklist"] = restore_numbers(row["checklist"])
    return columns


def _attach_columns(item: ParsedItem, columns: Row) -> ParsedItem:
    if isinstance(item, PendingRating):
        return item._replace(rating=replace(item.rating, columns=columns))
    if isinstance(item, DerivedPair):
        return item._replace(preference=replace(item.preference, columns=columns))
    return item if isinstance(item, str) else replace(item, columns=columns)


def _is_comparison_row(row: Row) -> bool:
    return any(name in row for name in ("chosen", "rejected", *FORMAT_BY_COLUMN))


def _has_no_response(row: Row) -> bool:
    """Return whether `row` only describes a user, for all prompts or for its own."""
    if any(row.get(name) for name in ("chosen", "rejected", "response")):
        return False
    has_blank_prompt = "prompt" in row and not row["prompt"]  # A row in a table of mixed feedback.
    return has_blank_prompt or row.keys() <= PROFILE_ROW_COLUMNS


def _parse_single_response(row: Row, user_id: str | None, timestamp: float | None) -> Iterator[ParsedItem]:
    prompt = add_row_context(fields.parse_prompt(fields.get_required_value(row, "prompt")), row)
    yield Query(user_id, prompt)
    if row.get("response") is None and not has_reaction(row):
        yield SKIP_UNRATED
        return
    turn = Turn(user_id, prompt, fields.parse_response(row, "response"), timestamp)
    yield from list(parse_reactions(turn, row)) or [SKIP_UNRATED]


def parse_query_row(raw_row: Row, response_column: str, is_response_required: bool) -> Query:
    """Parse a row of a file of prompts, or of responses to score.

    Args:
        raw_row: The row, with normalized column names. Of a chat log, the last turn is read.
        response_column: The column that has a response.
        is_response_required: Whether a row without that column is invalid.

    Returns:
        A `Response` if the row has one, or else a `Query`.

    Raises:
        ValueError: If the row is invalid.
    """
    row = convert_layout(raw_row)
    if has_media(row):
        raise ValueError("the row has images, video or audio. Pass text only")
    if "messages" in row and not row.get("prompt"):
        row["prompt"] = parse_messages(row["messages"])
        if not fields.is_answerable(row["prompt"]):
            row["prompt"], row["response"] = split_last_turn(row["prompt"])
    user_id = fields.parse_user_id(row.get("user_id"))
    prompt = add_row_context(fields.parse_prompt(fields.get_required_value(row, "prompt")), row)
    columns: dict[str, Any] = {}
    for name, value in row.items():
        if name not in QUERY_COLUMNS:
            # The numbers in a `history` keep their spelling, because the loader parses them again.
            columns[name] = value if name in ("history", "profile") else restore_numbers(value)
    if is_response_required or row.get(response_column):
        return Response(user_id, prompt, fields.parse_response(row, response_column), columns=columns)
    return Query(user_id, prompt, columns=columns)
