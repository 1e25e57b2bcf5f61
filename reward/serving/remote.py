"""`RemoteReward`: the client of `personal-align serve`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from http import HTTPStatus
from itertools import batched
from typing import Any, cast

import httpx
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from reward.contract import Row, TrlReward, build_rows
from reward.data import load_feedback
from reward.data.sources import Source
from reward.data.user_id_guard import UnknownUsersError
from reward.errors import InputError
from reward.explanation import Explanation
from reward.functions import RESERVED_ARGUMENTS
from reward.network import RetryableError, call_with_retries, validate_url
from reward.saving.manifest import RemoteComponent
from reward.saving.saver import RewardSaver
from reward.serving.schemas import ErrorResponse, InfoResponse, PrepareResponse, ScoreResponse, VotesResponse

TOKEN_ENV_VAR = "PERSONAL_ALIGN_TOKEN"
USER_COLUMNS = ("user_id", "history", "profile", "checklist")
ROWS_PER_REQUEST = 64
FEEDBACK_RECORDS_PER_REQUEST = 1024
CONNECT_DEADLINE_SECONDS = 5
ROW_TOO_LARGE_FAILURE = "the row is larger than the reward server's --max_body_mib"

AUTHORIZATION_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
BUSY_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)


class BodyTooLargeError(InputError):
    """A request is over the server's `--max_body_mib`."""


class RemoteReward(TrlReward):
    """A reward that a `personal-align serve` process computes. It is picklable and thread-safe.

    The bearer token is read from `PERSONAL_ALIGN_TOKEN` for each request, and is never stored.

    Args:
        url: The server's base URL.
        columns: The dataset columns to send to the server. None selects those that its reward reads: all
            of them, if that is a custom reward or a mixture.
        deadline: How long to retry a busy or restarting server, in seconds. After that, the rewards are None.
        max_failure_rate: The fraction of recent judgments that may fail before a call raises `JudgmentError`.
        name: The reward's name in the trainer's logs.

    Raises:
        InputError: If `url` contains a secret, the server is unreachable, or it rejects the token.
    """

    concurrent = True

    def __init__(
        self,
        url: str = "http://127.0.0.1:8765",
        columns: Sequence[str] | None = USER_COLUMNS,
        deadline: float = 600.0,
        max_failure_rate: float = 0.2,
        name: str = "remote",
    ) -> None:
        super().__init__(name, max_failure_rate)
        self.url = validate_url(url).geturl().rstrip("/")
        self.deadline = deadline
        info = self._request_or_raise("info", None, InfoResponse, min(deadline, CONNECT_DEADLINE_SECONDS))
        if columns is None and info.columns is not None:
            columns = list(dict.fromkeys([*USER_COLUMNS, *info.columns]))
        self.columns = None if columns is None else tuple(columns)

    def prepare(self, rows: Iterable[Row]) -> None:
        """Call `prepare` on the server's reward.

        Args:
            rows: The dataset's rows. Those with a `checklist` need no preparation, and are not sent.

        Raises:
            InputError: If the server is unreachable or rejects a row, or no `user_id` is known to it.
        """
        request_rows = []
        has_match = False
        for row in rows:
            if row.get("checklist"):
                has_match = True
                continue
            column_names = row if self.columns is None else ("prompt", *self.columns)
            request_rows.append({name: row[name] for name in column_names if name in row})

        responses = self._post_in_batches("prepare", request_rows, PrepareResponse, ROWS_PER_REQUEST)
        has_match |= any(response.known_user_rows for response in responses)
        if not has_match and any(response.unknown_user_rows for response in responses):
            raise UnknownUsersError(
                f"{self.url}: no `user_id` matches any user that the server has feedback of. Use the same ID "
                "format in both, or pass `user_id=None` to use the population's preferences."
            )

    def add_votes(self, votes: Source) -> None:
        """Add new feedback of any kind to the server's reward. Duplicates are ignored.

        Args:
            votes: Any source that `load_feedback` accepts.

        Raises:
            InputError: If the server is unreachable, or a record is invalid.
        """
        rows = [record.to_dict() for record in load_feedback(votes)]
        self._post_in_batches("votes", rows, VotesResponse, FEEDBACK_RECORDS_PER_REQUEST)

    def release(self) -> None:
        """Do nothing, because the server holds the weights."""

    @property
    def fingerprint(self) -> str | None:
        """The current fingerprint of the server's reward."""
        return self._request_or_raise("info", None, InfoResponse, self.deadline).fingerprint

    def to_component(self, saver: RewardSaver) -> RemoteComponent:
        """Return this reward's entry in `reward.json`. The server holds the feedback."""
        return RemoteComponent(
            name=self.__name__,
            max_failure_rate=self.max_failure_rate,
            url=self.url,
            columns=None if self.columns is None else list(self.columns),
            deadline=self.deadline,
        )

    def _judge(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        include_details: bool,
        columns: dict[str, Any],
    ) -> list[Explanation]:
        column_names = self._select_columns(columns, len(prompts))
        build_rows(prompts, completions, columns, column_names)  # It validates the lengths and completions.
        table = {"prompts": prompts, "completions": completions}
        table.update((name, columns[name]) for name in column_names)
        rows = [dict(zip(table, values, strict=True)) for values in zip(*table.values(), strict=True)]

        explanations: list[Explanation] = []
        for start in range(0, len(rows), ROWS_PER_REQUEST):
            batch = slice(start, start + ROWS_PER_REQUEST)
            try:
                explanations += self._score_batch(rows[batch], include_details)
            except RetryableError as error:
                # If the server was unavailable until the deadline, each later batch would time out too.
                failed_rows = rows[start:] if error.is_server_busy else rows[batch]
                for _ in failed_rows:
                    explanations.append({"reward": None, "failure": str(error), "cuts": []})
                if error.is_server_busy:
                    break
        return explanations

    def _select_columns(self, columns: Mapping[str, Any], row_count: int) -> list[str]:
        if self.columns is not None:
            return [name for name in self.columns if columns.get(name) is not None]
        column_names = []
        for name, values in columns.items():
            # A trainer also passes objects that are not columns, such as `trainer_state`.
            is_column = isinstance(values, list | tuple) and len(values) == row_count
            if name not in RESERVED_ARGUMENTS and (
                is_column or (name in USER_COLUMNS and values is not None)
            ):
                column_names.append(name)
        return column_names

    def _score_batch(self, rows: Sequence[Row], include_details: bool) -> list[Explanation]:
        columns = {}
        for name in rows[0]:
            columns[name] = [row[name] for row in rows]
        prompts = columns.pop("prompts")
        completions = columns.pop("completions")
        body = {
            "prompts": prompts,
            "completions": completions,
            "columns": columns,
            "explain": include_details,
        }
        try:
            response = self._request_with_retries("score", body, ScoreResponse, self.deadline)
        except BodyTooLargeError:
            if len(rows) == 1:
                return [{"reward": None, "failure": ROW_TOO_LARGE_FAILURE, "cuts": []}]
            middle = len(rows) // 2
            first_half = self._score_batch(rows[:middle], include_details)
            return first_half + self._score_batch(rows[middle:], include_details)
        if len(response.explanations) != len(rows):
            raise RetryableError("the reward server's reply had the wrong number of rows")
        return [cast(Explanation, explanation.model_dump()) for explanation in response.explanations]

    def _post_in_batches[M: BaseModel](
        self, path: str, rows: Sequence[Row], response_type: type[M], batch_size: int
    ) -> list[M]:
        responses = []
        for batch in batched(rows, batch_size):
            try:
                responses.append(self._request_or_raise(path, {"rows": batch}, response_type, self.deadline))
            except BodyTooLargeError:
                if len(batch) == 1:
                    raise
                responses += self._post_in_batches(path, batch, response_type, len(batch) // 2)
        return responses

    def _request_or_raise[M: BaseModel](
        self, path: str, body: Mapping[str, object] | None, response_type: type[M], deadline: float
    ) -> M:
        try:
            return self._request_with_retries(path, body, response_type, deadline)
        except RetryableError as error:
            remedy = "Start it with `personal-align serve`" if error.is_server_busy else "Check its log"
            raise InputError(f"{self.url}: {error}. {remedy}.") from None

    def _request_with_retries[M: BaseModel](
        self, path: str, body: Mapping[str, object] | None, response_type: type[M], deadline: float
    ) -> M:
        token = os.environ.get(TOKEN_ENV_VAR)
        headers = {"authorization": f"Bearer {token}"} if token else {}
        method = "GET" if body is None else "POST"
        content = (
            None if body is None else to_json(body, bytes_mode="base64", fallback=_convert_to_json_value)
        )

        # The message of a `RetryableError` becomes the `failure` of an explanation, and a counter's label.
        def send_request(timeout: float) -> M:
            try:
                response = self._client.request(
                    method, path, content=content, headers=headers, timeout=timeout
                )
            except httpx.HTTPError:
                raise RetryableError("the reward server did not answer", is_server_busy=True) from None
            self._check_status(response)
            try:
                return response_type.model_validate_json(response.content)
            except ValidationError:
                raise RetryableError("the reward server's reply was not readable") from None

        return call_with_retries(send_request, deadline)

    def _check_status(self, response: httpx.Response) -> None:
        status = response.status_code
        if status == HTTPStatus.OK:
            return
        try:
            error = ErrorResponse.model_validate_json(response.content)
        except ValidationError:  # A proxy in front of the server has its own error pages.
            error = ErrorResponse(detail=f"The reward server answered {status}.")
        if status in AUTHORIZATION_STATUSES:
            raise InputError(f"{self.url}: {error.detail} Set {TOKEN_ENV_VAR} to the server's token.")
        if status == HTTPStatus.CONTENT_TOO_LARGE:
            raise BodyTooLargeError(f"{self.url}: {error.detail}")
        if status == HTTPStatus.UNPROCESSABLE_CONTENT:
            raise InputError(f"{self.url}: {error.detail}")
        message = f"the reward server answered {status}"
        if error.cause:
            message += f": {error.cause}"
        raise RetryableError(message, is_server_busy=status in BUSY_STATUSES)

    @cached_property
    def _client(self) -> httpx.Client:
        return httpx.Client(base_url=self.url, trust_env=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_client"}


def _convert_to_json_value(value: Any) -> object:
    """Convert an array or a tensor to a list, and any other value with no JSON form to a string."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
