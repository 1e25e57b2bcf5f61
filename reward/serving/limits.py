"""Bounds on the text that reaches the reward, because a tokenizer needs over 100 bytes per character."""

from collections.abc import Mapping, Sequence

from reward.contract import RewardFunction, Row, RowError
from reward.explanation import Explanation
from reward.functions import call_reward_function
from reward.serving.schemas import ScoreRequest

DEFAULT_MAX_FIELD_CHARACTERS = 500_000
MAX_CALL_CHARACTERS = 1_000_000  # of the prompts and completions in one call of the reward


def count_characters(value: object) -> int:
    """Return the total length of the strings in a JSON value, including the keys of its objects."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(len(key) + count_characters(item) for key, item in value.items())
    if isinstance(value, list):
        return sum(map(count_characters, value))
    return 0


def describe_oversized_field(row: Mapping[str, object], max_field_characters: int) -> str | None:
    """Describe the first field of `row` that is over the limit, or return None if there is none.

    The limit applies to each record of a `history` separately, because they are tokenized separately.
    """
    for name, value in row.items():
        texts = value if name == "history" and isinstance(value, list) else [value]
        if any(count_characters(text) > max_field_characters for text in texts):
            return f"`{name}` is longer than the server's --max_field_characters {max_field_characters}"
    return None


def check_field_lengths(rows: Sequence[Row], max_field_characters: int) -> None:
    """Raise `RowError` if a field of any row is longer than `max_field_characters`."""
    for index, row in enumerate(rows):
        cause = describe_oversized_field(row, max_field_characters)
        if cause is not None:
            raise RowError(index, cause)


def score_within_limits(
    reward: RewardFunction, request: ScoreRequest, max_field_characters: int
) -> list[Explanation]:
    """Score a request in calls of bounded size.

    An oversized row is a failed judgment. It is not truncated, because a team criterion applies to the whole
    response, and it is not an error, because one runaway completion must not stop a trainer.

    Args:
        reward: The reward function.
        request: The rows, whose columns have equal lengths.
        max_field_characters: The maximum length of a prompt, a completion or a column's value.

    Returns:
        One explanation per completion.

    Raises:
        InputError: If a row is invalid.
    """
    explanations_by_index: dict[int, Explanation] = {}
    valid_indices = []
    for index, (prompt, completion) in enumerate(zip(request.prompts, request.completions, strict=True)):
        column_values = {name: values[index] for name, values in request.columns.items()}
        cause = describe_oversized_field({"prompt": prompt, "completion": completion}, max_field_characters)
        cause = cause or describe_oversized_field(column_values, max_field_characters)
        if cause is None:
            valid_indices.append(index)
        else:
            explanations_by_index[index] = {"reward": None, "failure": cause, "cuts": []}

    for indices in _split_by_size(request, valid_indices):
        explanations_by_index.update(zip(indices, _score_rows(reward, request, indices), strict=True))
    return [explanations_by_index[index] for index in range(len(request.prompts))]


def _split_by_size(request: ScoreRequest, indices: Sequence[int]) -> list[list[int]]:
    groups: list[list[int]] = []
    group_characters = 0
    for index in indices:
        row_characters = count_characters([request.prompts[index], request.completions[index]])
        if not groups or group_characters + row_characters > MAX_CALL_CHARACTERS:
            groups.append([])
            group_characters = 0
        groups[-1].append(index)
        group_characters += row_characters
    return groups


def _score_rows(reward: RewardFunction, request: ScoreRequest, indices: Sequence[int]) -> list[Explanation]:
    prompts = [request.prompts[index] for index in indices]
    completions = [request.completions[index] for index in indices]
    columns = {}
    for name, values in request.columns.items():
        columns[name] = [values[index] for index in indices]
    try:
        return call_reward_function(reward, prompts, completions, request.explain, **columns)
    except RowError as error:
        raise RowError(indices[error.index], error.cause) from None
