"""The policy server's FastAPI application."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from prometheus_client import Histogram
from pydantic_core import to_json
from starlette.types import Send

from alignment.inference.prompt_format import PromptFormat
from alignment.serving import completions
from alignment.serving.personalizer import Personalizer
from alignment.serving.relay import EVENT_STREAM_TYPE, CancellableResponse, relay_response, send_content
from alignment.serving.schemas import (
    ChatCompletionRequest,
    CorrectionRequest,
    DeletionResponse,
    FeedbackResponse,
    SelectionOptions,
    UserResponse,
)
from alignment.serving.selection import UpstreamSampler, WorkerScorer, select_completion
from alignment.serving.upstream import CHAT_PATH, Upstream, UpstreamStatusError
from alignment.serving.user_store import ForgottenUserError, RunInUseError, ServedProfile, UserStore
from alignment.storage.user_deletion import UnknownUserError
from reward.chat import Chat
from reward.checklist.prompts import with_profile
from reward.data import Feedback
from reward.data.fields import is_answerable, parse_user_id
from reward.errors import InputError, JudgmentError
from reward.models.probe_chats import PROBE_PROMPT
from reward.serving.base_server import BaseServer
from reward.serving.limits import DEFAULT_MAX_FIELD_CHARACTERS, check_field_lengths
from reward.serving.schemas import ErrorResponse, VotesRequest
from reward.serving.vote_store import parse_posted_feedback
from reward.serving.worker import RewardWorker
from reward.storage.forgotten_users import SKIP_FORGOTTEN_USER
from reward.tool_use import JsonObject

PROFILE_SOURCE_HEADER = "x-profile-source"
UNKNOWN_USER_MESSAGE = "That user has no profile and no feedback."
MAX_CONCURRENT_SELECTIONS = 64
LATENCY_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


@dataclass(frozen=True)
class RequestLimits:
    """The limits of the policy server.

    Attributes:
        max_body_bytes: The maximum size of a request body. A larger one gets status 413.
        max_queued_rows: The maximum number of completions in progress and users being updated. Further
            requests get status 429.
        max_field_characters: The maximum length of a message, or of a field of feedback.
        max_candidates: The maximum number of completions of one request for best-of-N or refinement.
    """

    max_body_bytes: int = 32 * 2**20
    max_queued_rows: int = 4096
    max_field_characters: int = DEFAULT_MAX_FIELD_CHARACTERS
    max_candidates: int = 16


def create_app(
    run: Path,
    upstream: Upstream,
    token: str | None = None,
    limits: RequestLimits | None = None,
    trust_remote_code: bool = False,
) -> FastAPI:
    """Create the application that serves a run's policy. It reads no profile and loads no weights.

    Args:
        run: The output directory of a `dpo` or `grpo` run. Posted feedback is stored in it.
        upstream: The server that has the policy's weights.
        token: As in `BaseServer`. An OpenAI client passes it as its API key.
        limits: The request limits.
        trust_remote_code: As in `load_reward`.

    Returns:
        The ASGI application.

    Raises:
        InputError: If `run` has no profiles, or has an unsupported format.
    """
    store = UserStore(run)
    personalizer = Personalizer(store, trust_remote_code)
    server = _PolicyServer(store, personalizer, upstream, token, limits or RequestLimits())
    routes = APIRouter()
    for prefix in ("/v1", ""):  # An OpenAI client adds every path to its base URL, which ends in /v1.
        user_path = f"{prefix}/users/{{user_id:path}}"
        routes.add_api_route(f"{prefix}/{CHAT_PATH}", server.create_completion, methods=["POST"])
        routes.add_api_route(f"{prefix}/models", server.list_models, methods=["GET"])
        routes.add_api_route(f"{prefix}/votes", server.add_votes, methods=["POST"])
        routes.add_api_route(user_path, server.get_user, methods=["GET"])
        routes.add_api_route(user_path, server.correct_user, methods=["PUT"])
        routes.add_api_route(user_path, server.forget_user, methods=["DELETE"])
    return server.build_app("personal-align policy server", routes, server.open_resources)


class _PolicyServer(BaseServer):
    """The endpoints of one application, and the state that they share."""

    def __init__(
        self,
        store: UserStore,
        personalizer: Personalizer,
        upstream: Upstream,
        token: str | None,
        limits: RequestLimits,
    ) -> None:
        super().__init__("policy", token, limits.max_body_bytes)
        self._store = store
        self._personalizer = personalizer
        self._upstream = upstream
        self._limits = limits
        self._prompt_format = PromptFormat(store.run)
        self._prompt_format.build_arguments(PROBE_PROMPT)  # An invalid tokenizer fails at startup.
        self._worker = RewardWorker(limits.max_queued_rows)
        self._selection_executor = ThreadPoolExecutor(MAX_CONCURRENT_SELECTIONS)

        self._requests = self.create_counter("requests", "Chat requests", "method", "profile")
        self._upstream_errors = self.create_counter("upstream_errors", "Errors passed through", "status")
        self._feedback_records = self.create_counter("feedback_records", "Feedback records posted")
        self._stale_profiles = self.create_counter("stale_profiles", "Requests with an outdated profile")
        self._request_seconds = Histogram(
            "policy_request_seconds",
            "Time to answer",
            ["method"],
            registry=self.registry,
            buckets=LATENCY_BUCKETS,
        )
        self.add_gauge("queued_rows", "Rows in progress", lambda: self._worker.queued_row_count)

    @asynccontextmanager
    async def open_resources(self, _: FastAPI) -> AsyncIterator[None]:
        def index_profiles() -> None:
            with suppress(InputError):  # Each request then reports the damaged file.
                self._store.read_profile(None)

        asyncio.get_running_loop().run_in_executor(None, index_profiles)
        async with self._upstream.open_session():
            yield

    def handle_error(self, error: Exception) -> Response:
        if isinstance(error, UpstreamStatusError):
            self._upstream_errors.labels(error.status).inc()
            return Response(error.content, error.status, error.headers)
        if isinstance(error, RunInUseError):
            error = HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        elif isinstance(error, ForgottenUserError):
            error = HTTPException(HTTPStatus.GONE, str(error))
        elif isinstance(error, UnknownUserError):
            error = HTTPException(HTTPStatus.NOT_FOUND, UNKNOWN_USER_MESSAGE)
        return super().handle_error(error)

    def format_error(self, status: int, body: ErrorResponse) -> dict[str, Any]:
        error_type = "invalid_request_error" if status < HTTPStatus.INTERNAL_SERVER_ERROR else "server_error"
        return {"error": {"message": body.detail, "type": error_type, "param": None, "code": str(status)}}

    async def list_models(self) -> Response:
        async with self._upstream.open_response("models") as response:
            return Response(await response.read(), response.status, media_type=response.content_type)

    async def create_completion(self, request: Request) -> Response:
        body = await self.parse_body(request, ChatCompletionRequest)
        user_id, chat = completions.parse_request(body, self._limits.max_field_characters)
        if body.personal_align is not None:
            self._check_selection(body, body.personal_align, chat)
        return CancellableResponse(partial(self._send_completion, body, user_id, chat))

    async def add_votes(self, request: Request) -> FeedbackResponse:
        body = await self.parse_body(request, VotesRequest)
        feedback = await asyncio.to_thread(
            parse_posted_feedback, body.rows, self._limits.max_field_characters
        )
        records_by_user: dict[str, list[Feedback]] = {}
        for record in feedback:
            records_by_user.setdefault(str(record.user_id), []).append(record)
        changed_count = 0
        with self._worker.reserve_rows(len(records_by_user)):
            # One call for each user, so that a large request does not hold up the others.
            for user_id, records in records_by_user.items():
                add_feedback = partial(self._personalizer.add_feedback, user_id, records)
                try:
                    changed_count += await self._worker.run_call(add_feedback)
                except ForgottenUserError:
                    feedback.skipped[SKIP_FORGOTTEN_USER] += len(records)
                else:
                    self._feedback_records.inc(len(records))
        vote_count = len(feedback) - feedback.skipped[SKIP_FORGOTTEN_USER]
        return FeedbackResponse(votes=vote_count, skipped=feedback.skipped, changed_profiles=changed_count)

    async def get_user(self, user_id: str) -> UserResponse:
        user_id = _parse_path_user_id(user_id)
        profile = await self._get_profile(user_id)
        run_rows, posted_rows = await asyncio.to_thread(self._store.read_rows, user_id)
        if profile.source == "population" and not run_rows and not posted_rows:
            raise HTTPException(HTTPStatus.NOT_FOUND, UNKNOWN_USER_MESSAGE)
        return UserResponse(
            user_id=user_id,
            profile=profile.text,
            source=profile.source,
            run_feedback=run_rows,
            posted_feedback=posted_rows,
        )

    async def correct_user(self, user_id: str, request: Request) -> UserResponse:
        user_id = _parse_path_user_id(user_id)
        body = await self.parse_body(request, CorrectionRequest)
        check_field_lengths([body.model_dump()], self._limits.max_field_characters)
        with self._worker.reserve_rows(1):
            await self._worker.run_call(partial(self._personalizer.correct_profile, user_id, body.profile))
        return await self.get_user(user_id)

    async def forget_user(self, user_id: str) -> DeletionResponse:
        forget_user = partial(self._personalizer.forget_user, _parse_path_user_id(user_id))
        with self._worker.reserve_rows(1):
            deletion = await self._worker.run_call(forget_user)
        if deletion.failures:
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, deletion.describe_failures())
        return DeletionResponse.from_deletion(deletion)

    def _check_selection(self, request: ChatCompletionRequest, options: SelectionOptions, chat: Chat) -> None:
        if options.candidate_count > self._limits.max_candidates:
            raise InputError(
                f"`personal_align` asks for up to {options.candidate_count} completions, above the server's "
                f"--max_candidates {self._limits.max_candidates}."
            )
        if request.n not in (None, 1):
            raise InputError(f"`n` must be 1 in a request with `personal_align`, got {request.n}.")
        if not is_answerable(chat):
            raise InputError(
                "With `personal_align`, `messages` must end with a user message or a tool result."
            )

    async def _get_profile(self, user_id: str | None) -> ServedProfile:
        if self._store.run_profiles.is_indexed:
            profile = self._store.read_profile(user_id)
        else:
            profile = await asyncio.to_thread(self._store.read_profile, user_id)
        if not profile.is_stale or user_id is None:
            return profile
        try:
            return await self._worker.run_call(partial(self._personalizer.update_profile, user_id))
        except JudgmentError, InputError, RunInUseError:
            self._stale_profiles.inc()
            return profile

    async def _send_completion(
        self, request: ChatCompletionRequest, user_id: str | None, chat: Chat, send: Send
    ) -> None:
        options = request.personal_align
        method = "plain" if options is None else "best_of" if options.best_of else "refine"
        row_count = 1 if options is None else options.candidate_count
        # The calls of such a policy are text, which is converted once the completion has ended.
        has_text_calls = bool(request.tools) and not self._prompt_format.has_tool_format
        build_body = partial(completions.build_upstream_body, request, prompt_format=self._prompt_format)

        with self._worker.reserve_rows(row_count), self._request_seconds.labels(method).time():
            profile = await self._get_profile(user_id)
            self._requests.labels(method, profile.source).inc()
            headers = {PROFILE_SOURCE_HEADER: str(profile.source)}
            if options is not None:
                build_task = partial(self._personalizer.build_task, user_id, chat, profile.text)
                task, scorer = await self._worker.run_call(build_task)
                sampler = UpstreamSampler(self._upstream, build_body)
                completion = await select_completion(
                    task, options, sampler, WorkerScorer(scorer, self._worker), self._selection_executor
                )
            elif has_text_calls:
                body = completions.disable_streaming(build_body(with_profile(chat, profile.text)))
                completion = await self._upstream.create_completion(body)
                completions.parse_first_choice(completion)
            else:
                await self._relay_completion(build_body(with_profile(chat, profile.text)), headers, send)
                return
            if has_text_calls and request.tool_choice != "none":
                completions.extract_tool_calls(completion)
            await _send_finished_completion(request, completion, headers, send)

    async def _relay_completion(self, body: JsonObject, headers: dict[str, str], send: Send) -> None:
        async with self._upstream.open_response(CHAT_PATH, body) as response:
            if response.status != HTTPStatus.OK:
                self._upstream_errors.labels(response.status).inc()
            await relay_response(send, response, headers)


async def _send_finished_completion(
    request: ChatCompletionRequest, completion: JsonObject, headers: dict[str, str], send: Send
) -> None:
    if request.stream:
        include_usage = bool((request.stream_options or {}).get("include_usage"))
        content = b"".join(completions.convert_to_events(completion, include_usage))
    else:
        content = to_json(completion)
    content_type = EVENT_STREAM_TYPE if request.stream else "application/json"
    await send_content(send, HTTPStatus.OK.value, {**headers, "content-type": content_type}, content)


def _parse_path_user_id(text: str) -> str:
    try:
        user_id = parse_user_id(text)
    except ValueError as error:
        raise InputError(f"{error}.") from None
    if user_id is None:
        raise InputError("The path must end with a user ID.")
    return user_id
