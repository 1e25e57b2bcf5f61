"""Concurrent requests to an OpenAI-compatible server, in an order that hits its prefix cache."""

import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import urlsplit

import openai

from reward.errors import InputError, JudgmentError
from reward.models.backends.openai_dialect import TOKEN_LIMIT_NAMES
from reward.models.backends.openai_schema import (
    ChatCompletion,
    ChatRequest,
    Choice,
    ServedModelInfo,
    Usage,
    parse_model_list,
)
from reward.models.backends.request_order import PrefixSignal, order_by_shared_prefix
from reward.models.backends.server_errors import describe_server_error
from reward.network import RetryableError, call_with_retries

logger = logging.getLogger(__name__)

API_KEY_ENV_VAR = "PERSONAL_ALIGN_API_KEY"
OPENAI_API_KEY_ENV_VAR = "OPENAI_API_KEY"
PLACEHOLDER_API_KEY = "none"
OPENAI_HOST = "api.openai.com"
# The maximum wait for another request's prefix, in seconds and as a fraction of `timeout`.
MAX_PREFIX_WAIT_SECONDS = 10.0
MAX_PREFIX_WAIT_FRACTION = 0.25

MAX_LOGGED_REJECTIONS = 5

# A key may lack the permission to list models, and a gateway may lack the route.
NO_MODEL_LIST_STATUS_CODES = (403, 404, 405, 501)
RETRYABLE_CLIENT_STATUS_CODES = (408, 409, 429)
BUSY_STATUS_CODES = (429, 502, 503)

UNREACHABLE_FAILURE = "the server did not answer"
SERVER_ERROR_FAILURE = "the server answered {}"
REJECTED_FAILURE = "the server rejected the request, perhaps as too long"

# A completion, or the cause of the request's failure.
ChatResult = Choice | str


@dataclass(frozen=True)
class Rejection:
    """A response with an error status that is the request's fault, or that every attempt received.

    Attributes:
        status_code: The HTTP status.
        reason: The server's message, without the words of the request's messages or of the API key.
    """

    status_code: int
    reason: str

    def __str__(self) -> str:
        return f"status {self.status_code}: {self.reason}"


class _StatusError(RetryableError):
    """An error status that may be transient."""

    def __init__(self, rejection: Rejection, retry_after: str) -> None:
        is_server_busy = rejection.status_code in BUSY_STATUS_CODES
        super().__init__(SERVER_ERROR_FAILURE.format(rejection.status_code), is_server_busy, retry_after)
        self.rejection = rejection


class OpenAIChatClient:
    """A picklable chat completions client with retries.

    Args:
        url: The root of the API, which usually ends in `/v1`.
        concurrency: Maximum number of requests in flight.
        timeout: Maximum seconds for a single attempt.
        deadline: Maximum seconds for a request, retries included.
    """

    def __init__(self, url: str, concurrency: int, timeout: float, deadline: float) -> None:
        self.url = url
        self.concurrency = concurrency
        self.timeout = timeout
        self.deadline = deadline
        self._last_response_time = time.monotonic()
        self._is_unavailable = False
        self._logged_rejections: set[Rejection] = set()

    def __getstate__(self) -> dict[str, object]:
        # `_client` contains the API key.
        return {name: value for name, value in vars(self).items() if name != "_client"}

    def list_models(self) -> list[ServedModelInfo] | Rejection:
        """List the server's models.

        Returns:
            The models, or the response of a server that does not list them.

        Raises:
            InputError: If the server rejects the API key, or does not respond with a list of models.
        """
        try:
            return parse_model_list(self._client.models.with_raw_response.list(timeout=self.timeout).content)
        except openai.APIStatusError as error:
            rejection = self._parse_rejection(error)
            if rejection.status_code in NO_MODEL_LIST_STATUS_CODES:
                return rejection
            cause = str(rejection)
        except (openai.APIError, ValueError) as error:
            cause = type(error).__name__
        raise self.create_listing_error(cause)

    def create_listing_error(self, cause: str) -> InputError:
        """Create the error for a server whose models are unknown, because of `cause`."""
        return InputError(
            f"{self.url}/models did not list any models ({cause}). Start the server, and pass its "
            "OpenAI-compatible URL, which usually ends in /v1, followed by # and the model's name."
        )

    def send_probe(self, request: ChatRequest) -> Choice | Rejection:
        """Send a request that has no personal text, to learn whether the server accepts it.

        Args:
            request: The request.

        Returns:
            The completion, or the server's rejection.

        Raises:
            InputError: If the server rejects the API key.
            JudgmentError: If the server is unreachable or busy until the deadline, or its reply is malformed.
        """
        try:
            return self._send_until_deadline(request, is_private=False)
        except RetryableError as error:
            if isinstance(error, _StatusError) and not error.is_server_busy:
                return error.rejection
            cause = error.rejection if isinstance(error, _StatusError) else error
            raise JudgmentError(f"{self.url} cannot be used: {cause}. Check the server's log.") from None

    def check_permission(self, rejection: Rejection) -> None:
        """Raise an `InputError` if `rejection`, the response to a minimal request, denies the API key."""
        if rejection.status_code in (401, 403):
            raise InputError(
                f"{self.url} rejected the API key ({rejection}). "
                f"Set {API_KEY_ENV_VAR}, or {OPENAI_API_KEY_ENV_VAR} for OpenAI."
            ) from None

    def create_completions(self, requests: Sequence[ChatRequest]) -> list[ChatResult]:
        """Send requests concurrently.

        Args:
            requests: The requests to send.

        Returns:
            For each request, its completion or the cause of its failure.

        Raises:
            InputError: If the server rejects the API key.
            JudgmentError: If the server became unavailable in the previous call, and still is.
        """
        # The caller has cached the previous call's results by now, so raising here loses nothing.
        if self._is_unavailable:
            self._check_availability()
        self._last_response_time = time.monotonic()
        self._is_unavailable = False

        schedule = order_by_shared_prefix([repr(request["messages"]) for request in requests])
        futures: dict[int, Future[ChatResult]] = {}
        wait_seconds = min(MAX_PREFIX_WAIT_SECONDS, MAX_PREFIX_WAIT_FRACTION * self.timeout)
        signals = [PrefixSignal(wait_seconds) for _ in requests]

        def send_after_dependency(index: int, dependency_index: int | None) -> ChatResult:
            if dependency_index is not None:
                signals[dependency_index].wait_until_finished()
            with signals[index].track_request():
                return self._send_with_retries(requests[index])

        executor = ThreadPoolExecutor(self.concurrency)
        try:
            for index, dependency_index in schedule:
                futures[index] = executor.submit(send_after_dependency, index, dependency_index)
            return [futures[index].result() for index in range(len(requests))]
        finally:
            executor.shutdown(wait=False, cancel_futures=True)

    @cached_property
    def _client(self) -> openai.OpenAI:
        api_key = os.environ.get(API_KEY_ENV_VAR)
        # OpenAI's key is sent only to OpenAI.
        if urlsplit(self.url).hostname == OPENAI_HOST:
            api_key = os.environ.get(OPENAI_API_KEY_ENV_VAR) or api_key
        return openai.OpenAI(base_url=self.url, api_key=api_key or PLACEHOLDER_API_KEY, max_retries=0)

    def _send_with_retries(self, request: ChatRequest) -> ChatResult:
        if self._is_unavailable:
            return UNREACHABLE_FAILURE
        start_time = time.monotonic()
        try:
            result = self._send_until_deadline(request)
        except RetryableError as error:
            if isinstance(error, _StatusError):
                self._log_rejection(error.rejection)
            # The remaining requests are abandoned only if the fault is the server's, not this request's.
            has_no_response = error.is_server_busy and self._last_response_time <= start_time
            if has_no_response and not self._is_unavailable and not self._can_complete(request):
                self._is_unavailable = True
            return str(error)
        if isinstance(result, Rejection):
            self._log_rejection(result)
            return REJECTED_FAILURE
        return result

    def _send_until_deadline(self, request: ChatRequest, is_private: bool = True) -> Choice | Rejection:
        def send_attempt(remaining_seconds: float) -> Choice | Rejection:
            return self._send_request(request, min(remaining_seconds, self.timeout), is_private)

        return call_with_retries(send_attempt, self.deadline)

    def _can_complete(self, failed_request: ChatRequest) -> bool:
        """Return whether the server responds to a minimal version of `failed_request`."""
        request = failed_request | {"messages": [{"role": "user", "content": "Hello"}]}
        request |= {name: 1 for name in TOKEN_LIMIT_NAMES if name in request}
        try:
            self._send_request(request, min(self.timeout, self.deadline))
        except RetryableError:
            return False
        return True

    def _send_request(
        self, request: ChatRequest, timeout: float, is_private: bool = True
    ) -> Choice | Rejection:
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=request["model"], messages=[], extra_body=request, timeout=timeout
            )
            completion = ChatCompletion.model_validate_json(response.content)
        except openai.APIConnectionError:
            raise RetryableError(UNREACHABLE_FAILURE, is_server_busy=True) from None
        except openai.APIStatusError as error:
            private_values = (request["messages"], request.get("tools", "")) if is_private else ()
            rejection = self._parse_rejection(error, private_values)
            if error.status_code < 500 and error.status_code not in RETRYABLE_CLIENT_STATUS_CODES:
                return rejection
            raise _StatusError(rejection, error.response.headers.get("retry-after", "")) from None
        except ValueError:
            raise RetryableError("the server's reply was not a chat completion") from None
        self._last_response_time = time.monotonic()
        choice = completion.choices[0]
        choice.usage = completion.usage or Usage()
        return choice

    def _parse_rejection(
        self, error: openai.APIStatusError, private_values: Sequence[object] = ()
    ) -> Rejection:
        """Only 401 always denies the key: a 403 can also refuse one parameter, or one prompt."""
        api_key = self._client.api_key
        secrets = () if api_key == PLACEHOLDER_API_KEY else (api_key,)
        reason = describe_server_error(error.response.text, (*private_values, *secrets))
        rejection = Rejection(error.status_code, reason)
        if error.status_code == 401:
            self.check_permission(rejection)
        return rejection

    def _log_rejection(self, rejection: Rejection) -> None:
        if rejection not in self._logged_rejections and len(self._logged_rejections) < MAX_LOGGED_REJECTIONS:
            self._logged_rejections.add(rejection)
            logger.warning("%s rejected a request (%s).", self.url, rejection)

    def _check_availability(self) -> None:
        try:
            self.list_models()
        except InputError:
            raise JudgmentError(
                f"{self.url} has not answered within deadline={self.deadline:g} seconds. Finished results "
                "are cached: restart the server, and run the same command."
            ) from None
