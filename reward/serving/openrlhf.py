"""OpenRLHF's remote reward protocol, translated to and from the reward server's own."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from reward.contract import Row, parse_rows
from reward.errors import InputError, JudgmentError
from reward.explanation import Explanation
from reward.serving.limits import describe_oversized_field
from reward.serving.schemas import ScoreRequest
from reward.serving.templated_text import extract_completion, extract_profile, parse_templated_prompt

PERSONAL_BASES = ("checklist", "profile", "history")


class OpenRlhfRequest(BaseModel):
    """The body of `POST /get_reward`.

    Attributes:
        query: Each decoded sequence: the prompt and the completion, with special tokens.
        prompts: Each prompt, with its chat template applied.
        labels: Each row's value of `--data.label_key`: a user ID, or an object of dataset columns, which may
            be JSON text. Its `prompt` replaces the messages that are recovered from `prompts`.
    """

    query: list[str]
    prompts: list[str]
    labels: list[dict[str, Any] | str | int | None] | None = None


class OpenRlhfResponse(BaseModel):
    """The response of `POST /get_reward`. Each list has one value per query.

    Attributes:
        rewards: The rewards, from which advantages are computed.
        scores: The same values, for dynamic filtering.
        extra_logs: `is_personal` and `judgment_failed`, as 0 or 1. The trainer logs their means.
    """

    rewards: list[float]
    scores: list[float]
    extra_logs: dict[str, list[float]]


def build_score_request(request: OpenRlhfRequest, max_field_characters: int) -> ScoreRequest:
    """Convert OpenRLHF's request to that of `POST /score`.

    Args:
        request: OpenRLHF's request.
        max_field_characters: A longer prompt is not parsed, and becomes a failed judgment.

    Returns:
        The rows to score.

    Raises:
        InputError: If the lists differ in length, or a row is invalid.
    """
    labels = request.labels or [None] * len(request.query)
    if not len(request.query) == len(request.prompts) == len(labels):
        raise InputError(
            "`query`, `prompts` and `labels` must have equal lengths, "
            f"got {len(request.query)}, {len(request.prompts)} and {len(labels)}."
        )
    raw_rows = [
        {"query": query, "prompt": prompt, "label": label}
        for query, prompt, label in zip(request.query, request.prompts, labels, strict=True)
    ]
    rows = parse_rows(raw_rows, lambda row: _parse_row(row, max_field_characters))
    columns = {}
    for name in {"prompt", "completion", "user_id"}.union(*rows):
        columns[name] = [row.get(name) for row in rows]
    return ScoreRequest.model_construct(
        prompts=columns.pop("prompt"), completions=columns.pop("completion"), columns=columns, explain=False
    )


def build_openrlhf_response(
    explanations: Sequence[Explanation], failure_reward: float | None
) -> OpenRlhfResponse:
    """Convert explanations to OpenRLHF's response.

    Args:
        explanations: One explanation per query.
        failure_reward: The reward of a failed judgment. The protocol cannot express a missing reward.

    Returns:
        The response.

    Raises:
        JudgmentError: If a judgment failed and `failure_reward` is None.
    """
    rewards = []
    for explanation in explanations:
        reward = failure_reward if explanation["reward"] is None else explanation["reward"]
        if reward is None:
            raise JudgmentError(
                f"A judgment failed: {explanation['failure']}. "
                "To continue after a failure, add ?failure_reward=0 to the URL."
            )
        rewards.append(reward)
    extra_logs = {
        "is_personal": [float(item.get("basis") in PERSONAL_BASES) for item in explanations],
        "judgment_failed": [float(item["reward"] is None) for item in explanations],
    }
    return OpenRlhfResponse(rewards=rewards, scores=rewards, extra_logs=extra_logs)


def _parse_row(raw_row: Row, max_field_characters: int) -> dict[str, Any]:
    if describe_oversized_field({"prompt": raw_row["prompt"]}, max_field_characters):
        return {"prompt": raw_row["prompt"], "completion": ""}
    row = _parse_label(raw_row["label"])
    row["completion"] = extract_completion(raw_row["query"], raw_row["prompt"])
    if not row.get("prompt"):
        row["prompt"], profile = extract_profile(parse_templated_prompt(raw_row["prompt"]))
        if profile and row.get("user_id") is None and not row.get("profile"):
            row["profile"] = profile
    return row


def _parse_label(label: dict[str, Any] | str | int | None) -> dict[str, Any]:
    if isinstance(label, dict):
        return dict(label)
    if not isinstance(label, str) or not label.lstrip().startswith("{"):
        return {"user_id": None if label == "" else label}  # OpenRLHF sends "" if there is no label key.
    try:
        return json.loads(label)
    except ValueError, RecursionError:
        raise ValueError("the label starts with `{` but is not valid JSON") from None
