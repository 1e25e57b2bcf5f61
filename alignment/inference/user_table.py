"""Lookup of one user's rows in a run's JSONL file, without keeping the file in memory."""

import json
import os
import re
import threading
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from alignment.storage.output_directory import ROW_COUNTS_KEY
from alignment.storage.run_files import read_results
from reward.storage.atomic_io import DamagedFileError

# How `write_jsonl` starts a row whose ID needs no escaping. Indexing such a line needs no JSON parsing.
ROW_START_PATTERN = re.compile(rb'\{"user_id": "([^"\\]*)"')

type FileVersion = tuple[int, int, int]


def get_file_version(file: Path | int) -> FileVersion | None:
    """Return a value that changes when a file, or a descriptor's file, does. None if it does not exist."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class _Index:
    """The byte offset of each line, sorted by the hash of its user ID."""

    version: FileVersion | None
    hashes: np.ndarray
    offsets: np.ndarray


class UserTable:
    """A JSONL file whose rows have a `user_id`. It is thread-safe.

    The first lookup builds an index of 16 bytes per row. It is rebuilt when the file changes, as `forget`
    changes it, so a lookup never returns a deleted row.

    Args:
        directory: The run's output directory.
        name: The file name.
    """

    def __init__(self, directory: Path, name: str) -> None:
        self.path = directory / name
        self._index: _Index | None = None
        self._lock = threading.Lock()

    @property
    def is_indexed(self) -> bool:
        """Whether the next lookup needs no pass over the file."""
        return self._index is not None and self._index.version == get_file_version(self.path)

    def find_rows(self, user_id: str | None) -> list[dict[str, Any]]:
        """Return a user's rows, in file order.

        Raises:
            DamagedFileError: If the file is truncated, or a row of the user is not valid JSON.
        """
        with self.path.open("rb") as file:
            index = self._get_index(file)
            user_hash = _hash_user_id(user_id)
            start = index.hashes.searchsorted(user_hash, "left")
            end = index.hashes.searchsorted(user_hash, "right")
            rows = []
            for offset in index.offsets[start:end].tolist():
                file.seek(offset)
                rows.append(self._parse_line(file.readline(), offset))
        return [row for row in rows if row.get("user_id") == user_id]

    def _get_index(self, file: BinaryIO) -> _Index:
        version = get_file_version(file.fileno())
        with self._lock:
            if self._index is None or self._index.version != version:
                self._index = self._build_index(file, version)
            return self._index

    def _build_index(self, file: BinaryIO, version: FileVersion | None) -> _Index:
        hashes = array("q")
        offsets = array("q")
        offset = 0
        for line in file:
            match = ROW_START_PATTERN.match(line)
            if match and line.endswith(b"}\n"):
                hashes.append(hash(match[1]))
            else:
                hashes.append(_hash_user_id(self._parse_line(line, offset).get("user_id")))
            offsets.append(offset)
            offset += len(line)
        results = read_results(self.path.parent) or {}
        expected_count = results.get(ROW_COUNTS_KEY, {}).get(self.path.name, 0)
        if len(offsets) < expected_count:
            raise DamagedFileError(self.path, f"it has {len(offsets)} of the run's {expected_count} rows")
        order = np.argsort(hashes, kind="stable")
        return _Index(version, np.asarray(hashes)[order], np.asarray(offsets)[order])

    def _parse_line(self, line: bytes, offset: int) -> dict[str, Any]:
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise DamagedFileError(self.path, f"the line at byte {offset} is not a JSON object")
        return row


def _hash_user_id(user_id: object) -> int:
    return hash(str(user_id).encode(errors="replace"))
