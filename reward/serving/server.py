"""The reward server's FastAPI application."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import Histogram
from pydantic import BaseModel, FiniteFloat

from reward.contract import RewardFunction, Row, TrlReward, parse_rows
from reward.data import Feedback
from reward.data.fields import parse_user_id
from reward.data.history import PreferenceHistory
from reward.errors import InputError
from reward.explanation import Explanation
from reward.functions import find_checklist_reward, get_reward_name
from reward.serving.base_server import BaseServer
from reward.serving.batcher import RequestBatcher
from reward.serving.limits import DEFAULT_MAX_FIELD_CHARACTERS, check_field_lengths
from reward.serving.openapi import build_openapi_schema
from reward.serving.openrlhf import (
    OpenRlhfRequest,
    OpenRlhfResponse,
    build_openrlhf_response,
    build_score_request,
)
from reward.serving.schemas import (
    ErrorResponse,
    InfoResponse,
    PrepareRequest,
    PrepareResponse,
    ScoreRequest,
    ScoreResponse,
    VotesRequest,
    VotesResponse,
)
from reward.serving.vote_store import parse_posted_feedback
from reward.serving.worker import RewardWorker
from reward.storage.forgotten_users import SKIP_FORGOTTEN_USER, ForgottenUsers

REQUEST_MODELS: dict[str, type[BaseModel]] = {
    "/score": ScoreRequest,
    "/prepare": PrepareRequest,
    "/votes": VotesRequest,
    "/get_reward": OpenRlhfRequest,
}


def create_app(
    reward: RewardFunction,
    token: str | None = None,
    max_body_bytes: int = 32 * 2**20,
    max_queued_rows: int = 4096,
    save_votes: Callable[[list[Feedback]], None] | None = None,
    max_field_characters: int = DEFAULT_MAX_FIELD_CHARACTERS,
    record_directories: Sequence[Path] = (),
) -> FastAPI:
    """Create the application that serves a reward.

    Args:
        reward: Any function with TRL's reward signature.
        token: The bearer token that every route except `/health` requires. If None, those routes accept
            only requests that are addressed to a loopback host and have no `Origin` header.
        max_body_bytes: The maximum size of a request body. A larger one gets status 413.
        max_queued_rows: The maximum number of rows waiting or being scored. Further requests get status 429.
        save_votes: Persists the feedback of `POST /votes`, once the reward has accepted it.
        max_field_characters: The maximum length of a prompt, a completion or a column's value. A longer one
            is a failed judgment in `POST /score`, and gets status 422 on the other routes.
        record_directories: Runs and saved rewards. `POST /votes` skips the users who were deleted from them.

    Returns:
        The ASGI application.
    """
    batcher = RequestBatcher(reward, RewardWorker(max_queued_rows), max_field_characters)
    server = _RewardServer(batcher, token, max_body_bytes, save_votes, record_directories)

    routes = APIRouter(responses={"default": {"model": ErrorResponse}})
    routes.add_api_route("/info", server.get_info, methods=["GET"])
    routes.add_api_route("/openapi.json", server.get_openapi_schema, methods=["GET"])
    routes.add_api_route("/score", server.score_completions, methods=["POST"], response_model=ScoreResponse)
    routes.add_api_route("/get_reward", server.score_for_openrlhf, methods=["POST"])
    routes.add_api_route("/prepare", server.prepare_rows, methods=["POST"])
    routes.add_api_route("/votes", server.add_votes, methods=["POST"], response_model_exclude_defaults=True)
    return server.build_app("personal-align reward server", routes)


class _RewardServer(BaseServer):
    """The endpoints of one application, and the state that they share."""

    def __init__(
        self,
        batcher: RequestBatcher,
        token: str | None,
        max_body_bytes: int,
        save_votes: Callable[[list[Feedback]], None] | None,
        record_directories: Sequence[Path],
    ) -> None:
        super().__init__("reward", token, max_body_bytes)
        self._reward = batcher.reward
        self._batcher = batcher
        self._save_votes = save_votes
        self._record_directories = record_directories
        self._scored_rows = self.create_counter("rows", "Rows scored", "outcome")
        self._request_seconds = Histogram(
            "reward_request_seconds", "Time to score a request", registry=self.registry
        )
        self.add_gauge("queued_rows", "Rows waiting", lambda: batcher.worker.queued_row_count)
        self.add_gauge("batches", "Batches scored", lambda: batcher.batch_count)

    def get_info(self) -> InfoResponse:
        return InfoResponse(
            name=get_reward_name(self._reward),
            fingerprint=getattr(self._reward, "fingerprint", None),
            columns=getattr(self._reward, "columns", None) if isinstance(self._reward, TrlReward) else None,
        )

    async def get_openapi_schema(self, request: Request) -> dict[str, Any]:
        return build_openapi_schema(request.app, REQUEST_MODELS)

    async def score_completions(self, request: Request) -> Response:
        body = await self.parse_body(request, ScoreRequest)
        return JSONResponse({"explanations": await self._score_request(body)})

    async def score_for_openrlhf(
        self, request: Request, failure_reward: FiniteFloat | None = None
    ) -> OpenRlhfResponse:
        body = await self.parse_body(request, OpenRlhfRequest)
        score_request = build_score_request(body, self._batcher.max_field_characters)
        return build_openrlhf_response(await self._score_request(score_request), failure_reward)

    async def prepare_rows(self, request: Request) -> PrepareResponse:
        body = await self.parse_body(request, PrepareRequest)
        return await self._batcher.worker.run_call(partial(self._prepare_reward, body.rows))

    async def add_votes(self, request: Request) -> VotesResponse:
        body = await self.parse_body(request, VotesRequest)
        return await self._batcher.worker.run_call(partial(self._ingest_feedback, body.rows))

    async def _score_request(self, request: ScoreRequest) -> list[Explanation]:
        with self._request_seconds.time():
            explanations = await self._batcher.score_request(request)
        for explanation in explanations:
            self._scored_rows.labels("failed" if explanation["failure"] else "scored").inc()
        return explanations

    def _prepare_reward(self, rows: Sequence[Row]) -> PrepareResponse:
        if not isinstance(self._reward, TrlReward):
            return PrepareResponse(rows=len(rows))
        check_field_lengths(rows, self._batcher.max_field_characters)
        self._reward.prepare(rows)
        return _count_rows_by_user(rows, self._reward)

    def _ingest_feedback(self, rows: Sequence[Row]) -> VotesResponse:
        if not isinstance(self._reward, TrlReward):
            raise InputError(
                f"This server's reward, {get_reward_name(self._reward)}, has no history to add votes to."
            )
        posted = parse_posted_feedback(rows, self._batcher.max_field_characters)
        forgotten_users = ForgottenUsers.load(*self._record_directories)
        feedback = [record for record in posted if record.user_id not in forgotten_users]
        if len(feedback) < len(posted):
            posted.skipped[SKIP_FORGOTTEN_USER] = len(posted) - len(feedback)
        if not feedback:
            return VotesResponse(votes=0, skipped=posted.skipped)
        # In this order, because stored feedback that the reward rejects would prevent every restart.
        self._reward.add_votes(feedback)
        if self._save_votes is not None:
            self._save_votes(feedback)
        return VotesResponse(votes=len(feedback), skipped=posted.skipped)


def _count_rows_by_user(rows: Sequence[Row], reward: TrlReward) -> PrepareResponse:
    """Count the rows of known and of unknown users, so that a client can check its whole dataset."""
    response = PrepareResponse(rows=len(rows))
    history = getattr(find_checklist_reward(reward) or reward, "history", None)
    if not isinstance(history, PreferenceHistory) or not history.by_user:
        return response
    user_ids = parse_rows(rows, lambda row: parse_user_id(row.get("user_id")))
    for row, user_id in zip(rows, user_ids, strict=True):
        if user_id in history.by_user or row.get("history"):
            response.known_user_rows += 1
        elif user_id is not None and not row.get("profile") and not row.get("checklist"):
            response.unknown_user_rows += 1
    return response
