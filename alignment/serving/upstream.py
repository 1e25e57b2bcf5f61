"""The HTTP client of the server that has the policy's weights."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json
from starlette.exceptions import HTTPException
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt

from reward.errors import InputError
from reward.models.backends.openai_client import API_KEY_ENV_VAR
from reward.network import is_url, validate_url

CONNECT_TIMEOUT_SECONDS = 10
KEEPALIVE_SECONDS = 4  # vLLM and llama.cpp close an idle connection after 5 seconds.
STALE_CONNECTION_ERRORS = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError)
MAX_RETRIES = 3
FORWARDED_HEADERS = ("content-type", "retry-after", "x-request-id")
CHAT_PATH = "chat/completions"


@dataclass
class UpstreamStatusError(Exception):
    """The upstream's error response, which the client receives unchanged."""

    status: int
    headers: dict[str, str]
    content: bytes = field(repr=False)


class Upstream:
    """An OpenAI-compatible server. Its API key is read from `PERSONAL_ALIGN_API_KEY`.

    Args:
        url: The root of its API. `/v1` is added if there is no path. A fragment, as in `#MODEL`, replaces
            the `model` of every request.
        timeout: The maximum number of seconds without any data from it.

    Raises:
        InputError: If `url` is not an HTTP URL, or has credentials or a query.
    """

    def __init__(self, url: str, timeout: float = 600.0) -> None:
        url_parts = validate_url(url)
        if not is_url(url) or not url_parts.hostname or url_parts.query:
            raise InputError(
                f"--upstream must be a URL with no query, such as http://127.0.0.1:8000/v1, got {url!r}."
            )
        self.url = url_parts._replace(path=url_parts.path.rstrip("/") or "/v1", fragment="").geturl()
        self._model_id = url_parts.fragment
        self._timeout = timeout
        self._session: aiohttp.ClientSession | None = None

    @asynccontextmanager
    async def open_session(self) -> AsyncIterator[None]:
        """Keep a connection pool for the duration of the block."""
        headers = {"content-type": "application/json"}
        if api_key := os.environ.get(API_KEY_ENV_VAR):
            headers["authorization"] = f"Bearer {api_key}"
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_SECONDS, sock_read=self._timeout),
            cookie_jar=aiohttp.DummyCookieJar(),  # A cookie would carry one user's state to another.
            headers=headers,
        ) as self._session:
            yield

    @asynccontextmanager
    async def open_response(
        self, path: str, body: Mapping[str, Any] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request. Leaving the block early closes the connection, which stops the generation.

        Args:
            path: The path below the API's root.
            body: The JSON body of a POST request, or None for a GET request.

        Raises:
            HTTPException: With status 502 if the connection fails, or 504 after `timeout`.
        """
        if body is not None and self._model_id:
            body = {**body, "model": self._model_id}
        try:
            async with await self._send_with_retries(path, body) as response:
                yield response
        except TimeoutError:
            raise HTTPException(
                HTTPStatus.GATEWAY_TIMEOUT, f"{self.url} timed out. See --upstream_timeout."
            ) from None
        except aiohttp.ClientError as error:
            raise HTTPException(
                HTTPStatus.BAD_GATEWAY, f"The connection to {self.url} failed ({type(error).__name__})."
            ) from None

    async def create_completion(self, body: Mapping[str, Any]) -> Any:
        """Return the JSON response to a chat completion request that is not streamed.

        Raises:
            UpstreamStatusError: If the upstream answers with an error.
            HTTPException: If it does not answer, or not with JSON.
        """
        async with self.open_response(CHAT_PATH, body) as response:
            content = await response.read()
        if response.status != HTTPStatus.OK:
            raise UpstreamStatusError(response.status, select_headers(response), content)
        try:
            return from_json(content)
        except ValueError:
            raise HTTPException(HTTPStatus.BAD_GATEWAY, f"{self.url} did not answer with JSON.") from None

    async def _send_with_retries(self, path: str, body: Mapping[str, Any] | None) -> aiohttp.ClientResponse:
        """The upstream may have closed a pooled connection. Repeating a request has no side effect."""
        # The first attempt bypasses tenacity, whose overhead is a large part of a request's CPU time.
        with suppress(*STALE_CONNECTION_ERRORS):
            return await self._send_request(path, body)
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(STALE_CONNECTION_ERRORS),
            stop=stop_after_attempt(MAX_RETRIES),
            reraise=True,
        )
        return await retrying(self._send_request, path, body)

    async def _send_request(self, path: str, body: Mapping[str, Any] | None) -> aiohttp.ClientResponse:
        assert self._session is not None
        method = "GET" if body is None else "POST"
        content = None if body is None else to_json(body)
        return await self._session.request(method, f"{self.url}/{path}", data=content, allow_redirects=False)


def select_headers(response: aiohttp.ClientResponse) -> dict[str, str]:
    """Return the headers of an upstream response that the client receives."""
    return {name: response.headers[name] for name in FORWARDED_HEADERS if name in response.headers}
