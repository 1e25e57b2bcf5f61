"""What the reward server and the policy server share: authorization, body limits, errors and metrics."""

import base64
import os
import secrets
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, generate_latest
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Lifespan, Message, Receive, Scope, Send

from reward.errors import InputError, format_validation_error
from reward.serving.error_responses import build_error_response
from reward.serving.remote import TOKEN_ENV_VAR
from reward.serving.schemas import ErrorResponse

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
MIN_TOKEN_LENGTH = 16


def read_token(host: str) -> str | None:
    """Return the token in `PERSONAL_ALIGN_TOKEN`, or None if it is not set.

    Raises:
        InputError: If `host` is not a loopback address, and the token is missing or too short.
    """
    token = os.environ.get(TOKEN_ENV_VAR, "")
    if host not in LOOPBACK_HOSTS and len(token) < MIN_TOKEN_LENGTH:
        raise InputError(
            f"--host {host} is not a loopback address: set {TOKEN_ENV_VAR} to a secret of at least "
            f"{MIN_TOKEN_LENGTH} characters."
        )
    return token or None


def run_app(app: FastAPI, host: str, port: int) -> None:
    """Serve `app` until the process is stopped. There is no access log, because a path can name a user."""
    uvicorn.run(app, host=host, port=port, log_level="warning", access_log=False)


class BaseServer:
    """The base class of a server's request handlers.

    Args:
        metric_prefix: The start of each metric's name.
        token: The token that every route except `/health` requires. If None, those routes accept only
            requests that are addressed to a loopback host and have no `Origin` header.
        max_body_bytes: The maximum size of a request body. A larger one gets status 413.

    Attributes:
        registry: The metrics of `GET /metrics`.
    """

    def __init__(self, metric_prefix: str, token: str | None, max_body_bytes: int) -> None:
        self.registry = CollectorRegistry()
        self._metric_prefix = metric_prefix
        self._token = token
        self._max_body_bytes = max_body_bytes
        self._rejected_requests = self.create_counter("refusals", "Requests refused", "status")

    def build_app(self, title: str, routes: APIRouter, lifespan: Lifespan[FastAPI] | None = None) -> FastAPI:
        """Create the application.

        Args:
            title: Its title in the OpenAPI schema.
            routes: The routes besides `/health` and `/metrics`. They require authorization.
            lifespan: Opens and closes the resources that need the event loop.

        Returns:
            The ASGI application.
        """
        # FastAPI's OpenTelemetry spans and logs would have paths and error messages, which can be personal.
        app = FastAPI(
            title=title, openapi_url=None, lifespan=lifespan, telemetry={"tracing": False, "logs": False}
        )
        app.add_api_route("/health", self.get_health, methods=["GET"])
        routes.add_api_route("/metrics", self.get_metrics, methods=["GET"], response_class=PlainTextResponse)
        app.include_router(routes, dependencies=[Depends(self.authorize_request)])
        app.add_exception_handler(HTTPException, self._handle_http_error)
        # After a handler of `Exception`, Starlette would raise again, and uvicorn would log the message.
        app.add_middleware(_ErrorMiddleware, handle_error=self.handle_error)
        return app

    def create_counter(self, name: str, description: str, *labels: str) -> Counter:
        """Add a counter to `GET /metrics`."""
        return Counter(f"{self._metric_prefix}_{name}", description, labels, registry=self.registry)

    def add_gauge(self, name: str, description: str, get_value: Callable[[], float]) -> None:
        """Add a gauge to `GET /metrics`."""
        Gauge(f"{self._metric_prefix}_{name}", description, registry=self.registry).set_function(get_value)

    async def authorize_request(self, request: Request) -> None:
        """Raise an error with status 401 or 403 unless the request may use the server."""
        if self._token is None:
            # A web page can reach loopback too: through DNS rebinding, or with a cross-origin request.
            if request.url.hostname not in LOOPBACK_HOSTS or "origin" in request.headers:
                raise HTTPException(
                    HTTPStatus.FORBIDDEN, "A server without a token accepts only local, non-browser clients."
                )
            return
        received_token = _parse_authorization(request.headers.get("authorization", ""))
        if not secrets.compare_digest(received_token, self._token.encode()):
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "The token is missing or wrong.")

    async def parse_body[M: BaseModel](self, request: Request, schema: type[M]) -> M:
        """Read and validate a JSON body.

        Raises:
            HTTPException: With status 413, as soon as the body is known to be over the limit.
            InputError: If the body does not match `schema`.
        """
        declared_size = int(request.headers.get("content-length", 0))
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if max(len(body), declared_size) > self._max_body_bytes:
                raise HTTPException(
                    HTTPStatus.CONTENT_TOO_LARGE,
                    f"The request body is over the limit of {self._max_body_bytes:,} bytes. "
                    "Send less in one request, or raise --max_body_mib.",
                )
        try:
            return schema.model_validate_json(body)
        except ValidationError as error:
            raise InputError(f"Invalid request body: {format_validation_error(error)}.") from None

    def handle_error(self, error: Exception) -> Response:
        """Count an error, and return its response."""
        status, body = build_error_response(error)
        self._rejected_requests.labels(status).inc()
        return JSONResponse(self.format_error(status, body), status)

    def format_error(self, status: int, body: ErrorResponse) -> dict[str, Any]:
        """Return the JSON body of an error. A subclass overrides it to follow another API's format."""
        return body.model_dump(exclude_none=True)

    async def get_health(self) -> dict[str, str]:
        """Report that the process is alive."""
        return {"status": "ok"}

    async def get_metrics(self) -> Response:
        """Return the metrics in Prometheus's text format."""
        return Response(generate_latest(self.registry), media_type=CONTENT_TYPE_LATEST)

    async def _handle_http_error(self, _: Request, error: Exception) -> Response:
        return self.handle_error(error)


def _parse_authorization(header: str) -> bytes:
    """Return a bearer token, or the password of Basic authentication, which a client can set in its URL."""
    scheme, _, credentials = header.partition(" ")
    if scheme != "Basic":
        return credentials.encode() if scheme == "Bearer" else b""
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""


class _ErrorMiddleware:
    """Turns any exception into a response. Unlike `BaseHTTPMiddleware`, it adds no task to a stream."""

    def __init__(self, app: ASGIApp, handle_error: Callable[[Exception], Response]) -> None:
        self._app = app
        self._handle_error = handle_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        has_started = False

        async def send_message(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            await self._app(scope, receive, send_message)
        except ClientDisconnect:
            await Response(status_code=HTTPStatus.BAD_REQUEST)(scope, receive, send)
        except Exception as error:
            response = self._handle_error(error)
            if not has_started:
                await response(scope, receive, send)
