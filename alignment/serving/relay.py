"""Responses that are produced while they are sent, and that stop when the client disconnects."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

import aiohttp
from fastapi import Response
from starlette.types import Receive, Scope, Send

from alignment.serving.completions import format_event
from alignment.serving.upstream import select_headers

EVENT_STREAM_TYPE = "text/event-stream"
STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}  # The latter is for nginx.
BROKEN_STREAM_ERROR = {"message": "The upstream's stream ended early.", "type": "server_error", "code": "502"}


class CancellableResponse(Response):
    """Runs a coroutine that sends the response. If the client disconnects, the coroutine is cancelled.

    Args:
        send_response: Receives the ASGI `send` function.
    """

    def __init__(self, send_response: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._send_response = send_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the response. The request's body must have been read."""
        response_task = asyncio.ensure_future(self._send_response(send))
        disconnect_task = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([response_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            response_task.cancel()
            disconnect_task.cancel()
        if response_task.done():
            response_task.result()


async def send_content(send: Send, status: int, headers: Mapping[str, str], content: bytes) -> None:
    """Send a complete response."""
    await _send_headers(send, status, {**headers, "content-length": str(len(content))})
    await send({"type": "http.response.body", "body": content})


async def relay_response(send: Send, response: aiohttp.ClientResponse, headers: Mapping[str, str]) -> None:
    """Send the upstream's status and body unchanged. A stream's data is sent as it arrives.

    Args:
        send: The ASGI `send` function.
        response: The upstream's response. If its stream breaks, the client receives an error event.
        headers: Headers to add.
    """
    all_headers = {**select_headers(response), **headers}
    if response.content_type != EVENT_STREAM_TYPE:
        await send_content(send, response.status, all_headers, await response.read())
        return
    await _send_headers(send, response.status, {**all_headers, **STREAM_HEADERS})
    # An incomplete line is held back, because an error event could not follow it.
    pending_data = b""
    try:
        async for data in response.content.iter_any():
            lines, separator, pending_data = (pending_data + data).rpartition(b"\n")
            await send({"type": "http.response.body", "body": lines + separator, "more_body": True})
    except aiohttp.ClientError, TimeoutError:
        pending_data = b"\n" + format_event({"error": BROKEN_STREAM_ERROR})
    await send({"type": "http.response.body", "body": pending_data})


async def _send_headers(send: Send, status: int, headers: Mapping[str, str]) -> None:
    encoded_headers = [(name.encode(), value.encode(errors="replace")) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": encoded_headers})
