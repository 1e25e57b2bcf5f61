"""Dynamic batching: requests that arrive while the reward is busy are merged into its next batch."""

import asyncio
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from reward.contract import RewardFunction
from reward.errors import InputError
from reward.explanation import Explanation
from reward.serving.limits import score_within_limits
from reward.serving.schemas import ScoreRequest
from reward.serving.worker import RewardWorker

TARGET_BATCH_SIZE = 256  # Requests are merged until a batch has at least this many rows.


@dataclass(frozen=True, eq=False)
class _PendingRequest:
    request: ScoreRequest
    future: asyncio.Future[list[Explanation]] = field(default_factory=asyncio.Future)

    @property
    def row_count(self) -> int:
        return len(self.request.prompts)

    @property
    def batch_key(self) -> tuple[bool, list[str]]:
        """Only requests with equal keys can be merged."""
        return self.request.explain, sorted(self.request.columns)


class RequestBatcher:
    """Queues score requests, and runs the reward on merged batches in one worker thread.

    Args:
        reward: The reward function.
        worker: Runs the reward, and limits the number of queued rows.
        max_field_characters: A row with a longer field is a failed judgment, and never reaches the reward.

    Attributes:
        batch_count: The number of batches scored.
    """

    def __init__(self, reward: RewardFunction, worker: RewardWorker, max_field_characters: int) -> None:
        self.reward = reward
        self.worker = worker
        self.max_field_characters = max_field_characters
        self.batch_count = 0
        self._queue: deque[_PendingRequest] = deque()
        self._worker_task: asyncio.Task[None] | None = None

    async def score_request(self, request: ScoreRequest) -> list[Explanation]:
        """Queue a request and wait for its result.

        Args:
            request: The rows to score.

        Returns:
            One explanation per completion.

        Raises:
            InputError: If the request is invalid, or has more than `max_queued_rows` rows.
            QueueFullError: If the request does not currently fit in the queue.
        """
        self._validate_request(request)
        pending = _PendingRequest(request)
        self.worker.admit_rows(pending.row_count)
        self._queue.append(pending)
        if self._worker_task is None or self._worker_task.done():
            self._worker_task = asyncio.create_task(self._drain_queue())
        return await asyncio.shield(pending.future)

    def _validate_request(self, request: ScoreRequest) -> None:
        row_count = len(request.prompts)
        for name, values in [("completions", request.completions), *request.columns.items()]:
            if len(values) != row_count:
                raise InputError(
                    f"`{name}` must have one entry for each prompt, "
                    f"got {len(values)} for {row_count} prompts."
                )

    async def _drain_queue(self) -> None:
        while self._queue:
            batch = self._dequeue_batch()
            await self._process_batch(batch)
            self.worker.release_rows(sum(pending.row_count for pending in batch))

    def _dequeue_batch(self) -> list[_PendingRequest]:
        batch_key = self._queue[0].batch_key
        batch = []
        row_count = 0
        while self._queue and self._queue[0].batch_key == batch_key and row_count < TARGET_BATCH_SIZE:
            pending = self._queue.popleft()
            batch.append(pending)
            row_count += pending.row_count
        return batch

    async def _process_batch(self, batch: list[_PendingRequest]) -> None:
        requests = [pending.request for pending in batch]
        try:
            explanations = await self.worker.run_call(partial(self._call_reward, requests))
        except Exception as error:
            if len(batch) == 1:
                batch[0].future.set_exception(error)
                return
            # Retry each request alone, so that one client's invalid row does not fail the other requests.
            for pending in batch:
                await self._process_batch([pending])
            return
        self.batch_count += 1
        remaining_explanations = iter(explanations)
        for pending in batch:
            pending.future.set_result(list(islice(remaining_explanations, pending.row_count)))

    def _call_reward(self, requests: list[ScoreRequest]) -> list[Explanation]:
        prompts = []
        completions = []
        columns: dict[str, list[Any]] = defaultdict(list)
        for request in requests:
            prompts.extend(request.prompts)
            completions.extend(request.completions)
            for name, values in request.columns.items():
                columns[name].extend(values)
        merged_request = ScoreRequest.model_construct(
            prompts=prompts, completions=completions, columns=columns, explain=requests[0].explain
        )
        return score_within_limits(self.reward, merged_request, self.max_field_characters)
