"""The one thread in which a server uses its reward, and the bound on the work that waits for it."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from reward.data.user_id_guard import allow_unknown_users
from reward.errors import InputError


class QueueFullError(Exception):
    """A request does not fit in the queue. The client should retry it later."""


class RewardWorker:
    """Runs functions that use a reward, one at a time, and counts the rows that are admitted.

    Args:
        max_queued_rows: The upper bound of `queued_row_count`.

    Attributes:
        queued_row_count: The number of rows that are waiting or in progress. Only the event loop changes it.
    """

    def __init__(self, max_queued_rows: int) -> None:
        self.max_queued_rows = max_queued_rows
        self.queued_row_count = 0
        # Each thread that runs a model keeps a separate OpenMP thread pool, and the pools contend for cores.
        self._executor = ThreadPoolExecutor(max_workers=1)

    def admit_rows(self, row_count: int) -> None:
        """Add a request's rows to `queued_row_count`.

        Raises:
            InputError: If `row_count` is above `max_queued_rows`.
            QueueFullError: If the rows do not currently fit in the queue.
        """
        if row_count > self.max_queued_rows:
            raise InputError(
                f"The request has {row_count} rows, above max_queued_rows={self.max_queued_rows}. "
                "Send smaller requests."
            )
        if self.queued_row_count + row_count > self.max_queued_rows:
            raise QueueFullError("The queue is full.")
        self.queued_row_count += row_count

    def release_rows(self, row_count: int) -> None:
        """Subtract finished rows from `queued_row_count`."""
        self.queued_row_count -= row_count

    @contextmanager
    def reserve_rows(self, row_count: int) -> Iterator[None]:
        """Count rows for the duration of the block. It raises the errors of `admit_rows`."""
        self.admit_rows(row_count)
        try:
            yield
        finally:
            self.release_rows(row_count)

    def submit_call[T](self, function: Callable[[], T]) -> Future[T]:
        """Schedule a call in the worker thread, from any thread."""

        def call_function() -> T:
            # A request is a fragment of one client's dataset, so it may well have only new users.
            with allow_unknown_users():
                return function()

        return self._executor.submit(call_function)

    async def run_call[T](self, function: Callable[[], T]) -> T:
        """Call a function in the worker thread, and return its result."""
        return await asyncio.wrap_future(self.submit_call(function))
