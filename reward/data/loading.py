"""Loading of validated records from a file, a saved or Hub dataset, or rows in memory."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import replace
from math import comb

from reward.chat import get_chat_identity
from reward.data.chronology import drop_repeated_profiles, keep_latest
from reward.data.column_mapping import ColumnMapper, ColumnMapping
from reward.data.comparisons import (
    SKIP_BAD_ROW,
    SKIP_REPLACED_RATING,
    SKIP_SINGLE_RATING,
    SKIP_TIE,
    SKIP_UNRATED,
)
from reward.data.ratings import MAX_RESPONSES_PER_QUERY, infer_scale, resolve_ratings
from reward.data.reactions import DerivedPair, ParsedItem, PendingRating
from reward.data.records import Feedback, Preference, Query, Rating, Records, Response, Statement
from reward.data.row_parser import FeedbackRowParser, parse_query_row
from reward.data.rows import BadRow, Row
from reward.data.sources import Source, describe_source, read_rows
from reward.errors import InputError, format_validation_error

MAX_BAD_ROW_CAUSES = 20
SKIP_STATEMENT = "a statement, not a pair"


def load_feedback(
    source: Source, columns: ColumnMapping = None, *, skip_bad_rows: bool = False
) -> Records[Feedback]:
    """Load feedback of every kind: pairs, ratings, edits, regenerations, comments, profiles and chat logs.

    Args:
        source: Any source that `load_preferences` accepts, including records and their `to_dict` rows.
        columns: Maps standard column names to the source's, as in `{"prompt": "question"}`.
        skip_bad_rows: Whether to skip and count invalid rows, instead of raising an error.

    Returns:
        The feedback. An edit, a regeneration, and two different ratings on one prompt are each a
        `Preference`. The attribute `skipped` counts what was left out, by reason.

    Raises:
        InputError: If the source is unreadable, has an invalid row, or has no usable rows.
    """
    if isinstance(source, Records) and source and all(isinstance(item, Feedback) for item in source):
        return source
    return collect_feedback(source, stream_feedback(source, columns, skip_bad_rows=skip_bad_rows))


def load_preferences(source: Source, columns: ColumnMapping = None) -> Records[Preference]:
    """Load preferences from rows of `user_id, prompt, chosen, rejected`, ratings, or a known dataset format.

    Args:
        source: A JSONL, JSON, CSV, Excel or Parquet file, a directory from `save_to_disk`, a Hub dataset as
            `owner/name[:config][@split]`, a `Dataset`, `DatasetDict` or `DataFrame`, or an iterable of rows.
        columns: Maps standard column names to the source's, as in `{"prompt": "question"}`.

    Returns:
        The preferences. Their `skipped` attribute counts ties and other skipped comparisons, by reason.

    Raises:
        InputError: If the source is unreadable, has an invalid row, or has no usable rows.
    """
    if isinstance(source, Records) and source and all(isinstance(item, Preference) for item in source):
        return source
    parser = FeedbackRowParser(read_statements=False)
    items = _parse_source(source, ColumnMapper(columns), parser.parse_row)
    feedback, rating_groups = _group_items(items)
    for ratings in rating_groups:
        if len(ratings) > MAX_RESPONSES_PER_QUERY:
            raise InputError(
                f"{describe_source(source)}: one user may rate at most {MAX_RESPONSES_PER_QUERY} responses "
                f"to one prompt, got {len(ratings)}."
            )
        singles = _append_rating_pairs(feedback, ratings)
        if singles:
            feedback.skipped.update(
                {SKIP_TIE: comb(len(singles), 2)} if singles[1:] else [SKIP_SINGLE_RATING]
            )

    preferences: Records[Preference] = Records()
    preferences.skipped = feedback.skipped
    for record in feedback:
        if isinstance(record, Preference):
            preferences.append(record)
        else:
            preferences.skipped[SKIP_SINGLE_RATING if isinstance(record, Rating) else SKIP_STATEMENT] += 1
    if not preferences:
        raise create_empty_source_error(source, preferences.skipped)
    return preferences


def stream_feedback(
    source: Source,
    columns: ColumnMapping = None,
    *,
    skip_bad_rows: bool = False,
    optional_columns: Collection[str] = (),
) -> Iterator[ParsedItem]:
    """Parse rows lazily, without holding any in memory.

    Args:
        source: Any source that `load_feedback` accepts.
        columns: Maps standard column names to the source's.
        skip_bad_rows: Whether an invalid row yields a skip reason, instead of raising an error.
        optional_columns: The standard names in `columns` whose column the source need not have.

    Returns:
        The items of each row, for `collect_feedback` or `DatasetStatistics`. Iteration raises `InputError`
        if the source is unreadable or has an invalid row.
    """
    mapper = ColumnMapper(columns, optional_columns)
    return _parse_source(source, mapper, FeedbackRowParser().parse_row, skip_bad_rows)


def collect_feedback(source: Source, items: Iterable[ParsedItem]) -> Records[Feedback]:
    """Convert the items of `stream_feedback` to records: pair the ratings, and drop repeated statements.

    Args:
        source: The source of `items`, for the error message.
        items: The parsed items.

    Returns:
        The feedback, as `load_feedback` returns it.

    Raises:
        InputError: If there is no feedback.
    """
    feedback, rating_groups = _group_items(items)
    for ratings in rating_groups:
        feedback.extend(_append_rating_pairs(feedback, ratings))
    if not feedback and not any(query.columns for query in feedback.logged_queries):
        raise create_empty_source_error(source, feedback.skipped)
    if any(isinstance(record, Statement) for record in feedback):
        feedback[:] = keep_latest(drop_repeated_profiles(feedback), _get_statement_identity)
    return feedback


def _group_items(items: Iterable[ParsedItem]) -> tuple[Records[Feedback], list[list[Rating]]]:
    """Return the finished records, and the pending ratings grouped by user and prompt."""
    feedback: Records[Feedback] = Records()
    pending_ratings = []
    for item in items:
        if isinstance(item, str):
            feedback.skipped[item] += 1
        elif isinstance(item, PendingRating):
            pending_ratings.append(item)
        elif isinstance(item, DerivedPair):
            feedback.append(item.preference)
        elif isinstance(item, Feedback):
            feedback.append(item)
        else:
            feedback.logged_queries.append(item)

    ratings_by_query: dict[Hashable, list[Rating]] = {}
    for rating in _apply_scale(pending_ratings):
        ratings_by_query.setdefault((rating.user_id, get_chat_identity(rating.prompt)), []).append(rating)
    return feedback, list(ratings_by_query.values())


def _apply_scale(items: list[PendingRating]) -> list[Rating]:
    """Put the ratings of one source on one scale, at whose ends are its thumbs."""
    scale = infer_scale({item.rating.score for item in items if not item.is_thumb})
    if scale is None:
        return [item.rating for item in items]
    ratings = []
    for rating, is_thumb in items:
        score = scale[int(rating.score)] if is_thumb else rating.score
        ratings.append(replace(rating, score=score, scale=scale))
    return ratings


def _append_rating_pairs(feedback: Records[Feedback], ratings: list[Rating]) -> list[Rating]:
    """Append the pairs of one user's ratings on one prompt, and return the ratings that give no pair."""
    group = resolve_ratings(ratings)
    for reason, count in ((SKIP_REPLACED_RATING, group.replaced_count), (SKIP_TIE, group.tie_count)):
        if count:
            feedback.skipped[reason] += count
    for chosen, rejected in group.pairs:
        timestamps = [rating.timestamp for rating in (chosen, rejected) if rating.timestamp is not None]
        last_timestamp = max(timestamps, default=None)
        pair = Preference(chosen.user_id, chosen.prompt, chosen.response, rejected.response, last_timestamp)
        feedback.append(replace(pair, columns=chosen.columns) if chosen.columns else pair)
    return group.singles


def _get_statement_identity(record: Feedback) -> Hashable:
    """Return a key that is equal for repeated statements, and unique for any other record."""
    if not isinstance(record, Statement):
        return object()
    return record.user_id, record.source, record.text, record.response, get_chat_identity(record.prompt)


def load_queries(source: Source, columns: ColumnMapping = None) -> Records[Query]:
    """Load prompts from rows of `user_id, prompt`.

    Args:
        source: Any source that `load_preferences` accepts.
        columns: Maps standard column names to the source's.

    Returns:
        One `Query` per row, with its other `columns`. A row with a `reference` answer is a `Response`.

    Raises:
        InputError: If the source is unreadable, has an invalid row, or is empty.
    """
    return _load_query_rows(source, columns, "reference", is_response_required=False)


def load_responses(source: Source, columns: ColumnMapping = None) -> Records[Response]:
    """Load responses to score from rows of `user_id, prompt, response`.

    Args:
        source: Any source that `load_preferences` accepts.
        columns: Maps standard column names to the source's.

    Returns:
        One `Response` per row, with its other `columns`.

    Raises:
        InputError: If the source is unreadable, has an invalid row, or is empty.
    """
    records = _load_query_rows(source, columns, "response", is_response_required=True)
    return Records(record for record in records if isinstance(record, Response))


def _load_query_rows(
    source: Source, columns: ColumnMapping, response_column: str, is_response_required: bool
) -> Records[Query]:
    def parse_row(row: Row) -> list[Query]:
        return [parse_query_row(row, response_column, is_response_required)]

    # A command applies one mapping to all its files, and checks it against the file of feedback.
    optional_columns = set(columns or ()) - {"user_id", "prompt"}
    mapper = ColumnMapper(columns, optional_columns, allow_standard_names=True)
    records = Records(item for item in _parse_source(source, mapper, parse_row) if isinstance(item, Query))
    if not records:
        raise create_empty_source_error(source, Counter())
    return records


def _parse_source[T](
    source: Source, mapper: ColumnMapper, parse_row: Callable[[Row], Iterable[T]], skip_bad_rows: bool = False
) -> Iterator[T | str]:
    """Apply `parse_row` to each row. An invalid row yields none of its items."""
    skip_reasons: set[str] = set()
    for location, row in read_rows(source, mapper):
        if isinstance(row, BadRow):
            cause = row.cause
        else:
            try:
                items = list(parse_row(row))
            except ValueError as error:
                cause = format_validation_error(error) + mapper.describe_unmatched_columns()
            except RecursionError:  # Some formats have JSON inside a field.
                cause = "a field is nested too deeply"
            else:
                yield from items
                continue
        if not skip_bad_rows:
            raise InputError(f"{location}: {cause}.")
        yield _create_skip_reason(cause, skip_reasons)
    if unmatched_columns := mapper.describe_unmatched_columns():
        raise InputError(f"{describe_source(source)}:{unmatched_columns.removeprefix('.')}.")


def _create_skip_reason(cause: str, known_reasons: set[str]) -> str:
    """Return the first sentence of `cause`, without the positions that differ between rows."""
    summary = re.sub(r" \(.*\)|(?<=message) \d+| at character \d+", "", cause.partition(". ")[0])
    reason = f"{SKIP_BAD_ROW}: {summary}"
    if len(known_reasons) < MAX_BAD_ROW_CAUSES:
        known_reasons.add(reason)
    return reason if reason in known_reasons else f"{SKIP_BAD_ROW}: other causes"


def create_empty_source_error(source: Source, skipped: Counter[str]) -> InputError:
    """Return the error for a source with no usable rows, with the counts of what was `skipped`."""
    message = f"{describe_source(source)}: no usable rows."
    if skipped:
        message += f" Skipped: {dict(skipped)}."
    if skipped[SKIP_UNRATED]:
        message += " If the rating column has another name, pass --columns rating=NAME."
    return InputError(message)
