"""A reward function for verl, which scores each rollout on a `personal-align serve` process.

verl runs on Python 3.10 to 3.12, where personal-align cannot be installed, so this file uses only the
standard library and the syntax of Python 3.10. Copy it to every node, and pass:

    reward.custom_reward_function.path=verl_reward.py
    +reward.custom_reward_function.reward_kwargs.url=http://127.0.0.1:8765
"""

import json
import os
import time
from collections.abc import Mapping, Sequence
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

TOKEN_ENV_VAR = "PERSONAL_ALIGN_TOKEN"
USER_COLUMNS = ("user_id", "history", "profile", "checklist")
PERSONAL_BASES = ("checklist", "profile", "history")
BUSY_STATUSES = (429, 502, 503)
CONNECTION_ERRORS = (OSError, HTTPException)
RETRY_DELAY_SECONDS = 1.0


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    url: str = "http://127.0.0.1:8765",
    columns: Sequence[str] = (),
    deadline: float = 600.0,
    failure_reward: float | None = None,
    **verl_kwargs: Any,
) -> dict[str, float]:
    """Score one rollout. verl calls it from many threads, and the server batches their requests.

    Args:
        data_source: Unused.
        solution_str: The completion.
        ground_truth: Sent as a column if `columns` names it.
        extra_info: The row's `extra_info`. verl passes neither the prompt nor the other dataset columns, so
            it must have `prompt` (or `question`), and one of `user_id`, `history`, `profile` and `checklist`.
            A `user_id` of None selects the population's preferences. It may have `tools`.
        url: The reward server's base URL. Its token is read from `PERSONAL_ALIGN_TOKEN`.
        columns: Further keys of `extra_info` to send, for a custom reward.
        deadline: How long to retry a busy or restarting server, in seconds.
        failure_reward: The reward of a failed judgment. verl cannot express a missing reward.
        **verl_kwargs: Unused. verl adds arguments if it also runs a reward model.

    Returns:
        The reward as `score`, with `is_personal` and `judgment_failed` as 0 or 1.

    Raises:
        ValueError: If `extra_info` lacks the prompt or the user.
        RuntimeError: If the server is unreachable or rejects the row, or the judgment failed and
            `failure_reward` is None.
    """
    row = {"ground_truth": ground_truth, **(extra_info or {})}
    prompt = row.get("question") if row.get("prompt") is None else row["prompt"]
    if prompt is None or not any(name in row for name in USER_COLUMNS):
        raise ValueError(
            f"`extra_info` must have `prompt` and `user_id`, got the keys {sorted(extra_info or {})}. "
            "Add them to the dataset's `extra_info` column."
        )
    column_values = {name: [row.get(name)] for name in (*USER_COLUMNS, "tools", *columns)}
    body = {"prompts": [prompt], "completions": [solution_str], "columns": column_values}
    [explanation] = _post_with_retries(f"{url.rstrip('/')}/score", body, deadline)["explanations"]

    score = failure_reward if explanation["reward"] is None else explanation["reward"]
    if score is None:
        raise RuntimeError(
            f"A judgment failed: {explanation['failure']}. To continue, set reward_kwargs.failure_reward."
        )
    return {
        "score": float(score),
        "is_personal": float(explanation.get("basis") in PERSONAL_BASES),
        "judgment_failed": float(explanation["reward"] is None),
    }


def _post_with_retries(url: str, body: Mapping[str, Any], deadline: float) -> Any:
    headers = {"content-type": "application/json"}
    if token := os.environ.get(TOKEN_ENV_VAR):
        headers["authorization"] = f"Bearer {token}"
    request = Request(url, json.dumps(body, default=_convert_to_json_value).encode(), headers)
    opener = build_opener(ProxyHandler({}))  # Personal text must not go through the environment's proxy.
    end_time = time.monotonic() + deadline
    while True:
        try:
            with opener.open(request, timeout=deadline) as response:
                return json.load(response)
        except HTTPError as error:
            with error:
                cause = f"answered {error.code}: {error.read().decode(errors='replace')}"
            if error.code not in BUSY_STATUSES:
                raise RuntimeError(f"{url} {cause}") from None
        except CONNECTION_ERRORS:
            cause = "did not answer. Start it with `personal-align serve`."
        if time.monotonic() + RETRY_DELAY_SECONDS >= end_time:
            raise RuntimeError(f"{url} {cause}")
        time.sleep(RETRY_DELAY_SECONDS)


def _convert_to_json_value(value: Any) -> object:
    """Convert a NumPy value, which verl's batches contain, to Python's, and any other value to a string."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
