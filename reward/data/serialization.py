"""Parsing of the rows that `Rating.to_dict` and `Statement.to_dict` write."""

from typing import get_args

from reward.data import fields
from reward.data.ratings import parse_rating
from reward.data.records import Rating, Statement, StatementSource
from reward.data.rows import Row
from reward.data.timestamps import parse_timestamp

STATEMENT_SOURCES = get_args(StatementSource)


def parse_serialized_feedback(row: Row) -> Rating | Statement:
    """Parse a row that has a `feedback_kind` column.

    Args:
        row: The serialized record.

    Returns:
        The record.

    Raises:
        ValueError: If a field is missing or invalid.
    """
    if row["feedback_kind"] == "statement":
        return _parse_statement(row)
    if row["feedback_kind"] != "rating":
        raise ValueError("`feedback_kind` must be rating or statement")
    score = parse_rating(fields.get_required_value(row, "score"))
    if score is None:
        raise ValueError("`score` must be a finite number")
    return Rating(
        user_id=fields.parse_user_id(row.get("user_id")),
        prompt=fields.parse_prompt(fields.get_required_value(row, "prompt")),
        response=fields.parse_response(row, "response"),
        score=score,
        timestamp=parse_timestamp(row.get("timestamp")),
        scale=_parse_scale(row["scale"], score) if row.get("scale") else None,
    )


def _parse_scale(value: object, score: float) -> tuple[float, float]:
    bounds = [parse_rating(bound) for bound in value] if isinstance(value, list | tuple) else []
    match bounds:
        case [float(low), float(high)] if low <= score <= high and low < high:
            return low, high
    raise ValueError("`scale` must be the lowest and the highest score, with `score` between them")


def _parse_statement(row: Row) -> Statement:
    source = fields.get_required_value(row, "source")
    if source not in STATEMENT_SOURCES:
        raise ValueError(f"`source` must be one of: {', '.join(STATEMENT_SOURCES)}")
    return Statement(
        user_id=fields.parse_user_id(row.get("user_id")),
        prompt=[] if source == "profile" else fields.parse_prompt(fields.get_required_value(row, "prompt")),
        text=fields.parse_response(row, "text"),
        source=source,
        response=fields.parse_response(row, "response") if row.get("response") else "",
        timestamp=parse_timestamp(row.get("timestamp")),
    )
