"""A content-addressed cache of results that several processes can share.

A result is stored under a hash of all its inputs, so a changed input or setting is a cache miss. Items are
processed in fixed shards, each saved as one JSONL file. Processes that share the directory claim shards with
file locks, which are released when a process is killed, so they need no process group.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from threading import Lock
from typing import Any

from cachetools import LRUCache
from tqdm import tqdm

from reward.hashing import compute_hash
from reward.storage.artifacts import check_format
from reward.storage.atomic_io import write_json
from reward.storage.locks import create_lock, try_acquire
from reward.storage.shard_store import ShardStore

CACHE_FORMAT_VERSION = 1
CACHE_FORMAT_FILE = "format.json"
LOCKS_DIRECTORY = ".locks"
# The memory for each stage's most recently used results.
MAX_MEMORY_BYTES = 64 * 2**20
MAX_MEMORY_BYTES_WITH_DIRECTORY = 4 * 2**20
ENTRY_OVERHEAD_BYTES = 500


class ResultCache:
    """JSON results by stage and key.

    Memory use is bounded. An evicted result is read from `directory` again or, without one, recomputed.

    Args:
        directory: The cache directory. If None, results are cached in memory only.
        progress: Whether to show a progress bar while results are computed.

    Raises:
        InputError: If `directory` holds a cache with another format version.
    """

    def __init__(self, directory: str | Path | None = None, progress: bool = False) -> None:
        self.directory = None if directory is None else Path(directory)
        self.progress = progress
        self._stages: dict[str, _Stage] = {}
        if self.directory is not None:
            format_path = self.directory / CACHE_FORMAT_FILE
            if not format_path.exists():
                write_json(format_path, {"format": CACHE_FORMAT_VERSION})
            check_format(format_path, CACHE_FORMAT_VERSION)

    def __getstate__(self) -> dict[str, object]:
        """Omit the results in memory and the indexes, which belong to one process."""
        return {**vars(self), "_stages": {}}

    def get_or_compute[T](
        self,
        stage: str,
        items: Sequence[T],
        key: Callable[[T], object],
        compute_batch: Callable[[list[T]], Sequence[Any]],
        shard_size: int,
        sort_key: Callable[[T], Any] | None = None,
    ) -> list[Any]:
        """Return the result of each item, computing only those that are not cached.

        Args:
            stage: The namespace of the results, and the name of their subdirectory.
            items: The inputs. Items with equal keys are computed once.
            key: Returns everything that an item's result depends on, in a form that `compute_hash` accepts.
            compute_batch: Returns one JSON value per item. None is a failure, which is not cached, so the
                next call retries it.
            shard_size: The maximum number of items per call of `compute_batch`.
            sort_key: Orders the items before they are split into shards. By default they keep their order.

        Returns:
            One result per item, or None where the computation failed.
        """
        stage_results = self._open_stage(stage)
        shards = stage_results.shards
        cache_keys = [compute_hash(key(item)) for item in items]
        item_by_key = dict(zip(cache_keys, items, strict=True))
        # The call keeps its own results, so their number is not limited by the cache's memory.
        results = stage_results.find_results(list(item_by_key))

        def process_shard(shard_keys: list[str]) -> None:
            if shards is not None:
                results.update(shards.read_shard(shard_keys))
            missing_keys = [cache_key for cache_key in shard_keys if cache_key not in results]
            if not missing_keys:
                return
            values = compute_batch([item_by_key[cache_key] for cache_key in missing_keys])
            for cache_key, value in zip(missing_keys, values, strict=True):
                if value is not None:
                    results[cache_key] = value
                    stage_results.keep_in_memory(cache_key, value)
            if shards is not None:
                shards.write_shard(shard_keys, results)

        ordered_keys = list(item_by_key)
        if sort_key is not None:
            ordered_keys.sort(key=lambda cache_key: sort_key(item_by_key[cache_key]))
        self.process_shards(stage, ordered_keys, results.__contains__, process_shard, shard_size)
        return [results.get(cache_key) for cache_key in cache_keys]

    def process_shards(
        self,
        stage: str,
        keys: list[str],
        is_done: Callable[[str], bool],
        process_shard: Callable[[list[str]], None],
        shard_size: int,
    ) -> None:
        """Process each incomplete shard of `keys`, while holding that shard's file lock.

        Args:
            stage: The namespace of the locks, and the label of the progress bar.
            keys: The cache keys, which are split into consecutive shards.
            is_done: Returns whether a key already has a result.
            process_shard: Computes and stores the results of a shard's keys. It must first load any results
                that another process has stored since `is_done` was called.
            shard_size: The maximum number of keys per shard.
        """
        # Each entry is a shard's keys, and whether to block on its lock.
        queue: deque[tuple[list[str], bool]] = deque()
        done_count = 0
        for shard in batched(keys, shard_size):
            if all(map(is_done, shard)):
                done_count += len(shard)
            else:
                queue.append((list(shard), False))

        show_progress = self.progress and bool(queue)
        with tqdm(desc=stage, total=len(keys), initial=done_count, disable=not show_progress) as progress_bar:
            while queue:
                shard_keys, blocking = queue.popleft()
                if self._process_with_lock(stage, shard_keys, process_shard, blocking):
                    progress_bar.update(len(shard_keys))
                else:
                    # Another process holds this shard's lock. Process the other shards, then wait for it.
                    queue.append((shard_keys, True))

    def _process_with_lock(
        self, stage: str, shard_keys: list[str], process_shard: Callable[[list[str]], None], blocking: bool
    ) -> bool:
        """Return False, without processing, if another process holds the lock and `blocking` is false."""
        if self.directory is None:
            process_shard(shard_keys)
            return True
        lock = create_lock(self.directory / LOCKS_DIRECTORY / f"{stage}-{compute_hash(shard_keys)}")
        if blocking:
            lock.acquire()
        elif not try_acquire(lock):
            return False
        try:
            process_shard(shard_keys)
        finally:
            lock.release()
        return True

    def _open_stage(self, stage: str) -> _Stage:
        if stage not in self._stages:
            self._stages[stage] = _Stage(None if self.directory is None else self.directory / stage)
        return self._stages[stage]


class _Stage:
    """One stage's results: the most recently used ones in memory and, with a directory, all on disk."""

    def __init__(self, directory: Path | None) -> None:
        self.shards = None if directory is None else ShardStore(directory)
        max_bytes = MAX_MEMORY_BYTES if directory is None else MAX_MEMORY_BYTES_WITH_DIRECTORY
        self._recent_results: LRUCache[str, Any] = LRUCache(max_bytes, getsizeof=_estimate_size)
        self._memory_lock = Lock()

    def find_results(self, keys: list[str]) -> dict[str, Any]:
        with self._memory_lock:
            results = {key: self._recent_results[key] for key in keys if key in self._recent_results}
        if self.shards is not None:
            stored_results = self.shards.find_results([key for key in keys if key not in results])
            for key, value in stored_results.items():
                self.keep_in_memory(key, value)
            results.update(stored_results)
        return results

    def keep_in_memory(self, key: str, value: object) -> None:
        with self._memory_lock, suppress(ValueError):  # Raised for a value larger than the whole limit.
            self._recent_results[key] = value


def _estimate_size(value: object) -> int:
    return ENTRY_OVERHEAD_BYTES + 2 * len(repr(value))
