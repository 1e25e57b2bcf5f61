"""The measured tokens and time of each stage of a run, which `results.json` has under `usage`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum
from typing import TypedDict

import psutil

from reward.models.token_counter import get_token_count

USAGE_KEY = "usage"
TOTAL_KEY = "total"


class Stage(StrEnum):
    """The stages of a run, in order. The values are keys of `results.json`: do not change them."""

    STARTUP = "startup"
    REWARD_SELECTION = "reward selection"
    CHECKLISTS = "checklists"
    SAMPLING = "sampling"
    SCORING = "scoring"
    TRAINING = "training"
    EVALUATION = "evaluation"


class Usage(TypedDict):
    """What one process spent.

    Attributes:
        tokens: The token positions in the forward passes of its in-process models, padding included.
        seconds: The elapsed time.
        cpu_seconds: The CPU time of all of its threads.
    """

    tokens: int
    seconds: float
    cpu_seconds: float


class UsageMeter:
    """Accumulates the usage of each stage. `measure_stage` reports to the meter that was created last."""

    def __init__(self) -> None:
        self._initial_token_count = get_token_count()
        self._usage_by_stage = {Stage.STARTUP: self.read_total()}
        self._is_measuring = False
        _current_meter.set(self)

    def read_total(self) -> Usage:
        """Return the time since the process started, and the tokens since the meter was created."""
        return Usage(
            tokens=get_token_count() - self._initial_token_count,
            seconds=get_process_seconds(),
            cpu_seconds=time.process_time(),
        )

    @contextmanager
    def measure_block(self, stage: Stage) -> Iterator[None]:
        """Add the block's usage to `stage`, unless the block is within another stage."""
        if self._is_measuring:
            yield
            return
        self._is_measuring = True
        start = self.read_total()
        try:
            yield
        finally:
            self._is_measuring = False
            end = self.read_total()
            usage = self._usage_by_stage.setdefault(stage, Usage(tokens=0, seconds=0, cpu_seconds=0))
            usage["tokens"] += end["tokens"] - start["tokens"]
            usage["seconds"] += end["seconds"] - start["seconds"]
            usage["cpu_seconds"] += end["cpu_seconds"] - start["cpu_seconds"]

    def to_dict(self) -> dict[str, Usage]:
        """Return the usage by stage, and the total, which includes what no stage accounts for."""
        usages = {
            stage.value: self._usage_by_stage[stage] for stage in Stage if stage in self._usage_by_stage
        }
        usages[TOTAL_KEY] = self.read_total()
        return {name: _round_usage(usage) for name, usage in usages.items()}


_current_meter: ContextVar[UsageMeter | None] = ContextVar("usage_meter", default=None)


@contextmanager
def measure_stage(stage: Stage) -> Iterator[None]:
    """Attribute a block, or each call of a decorated function, to `stage`. Outside a run it does nothing."""
    meter = _current_meter.get()
    if meter is None:
        yield
        return
    with meter.measure_block(stage):
        yield


def get_process_seconds() -> float:
    """Return the time since the process started."""
    return time.time() - psutil.Process().create_time()


def _round_usage(usage: Usage) -> Usage:
    return Usage(
        tokens=usage["tokens"], seconds=round(usage["seconds"], 2), cpu_seconds=round(usage["cpu_seconds"], 2)
    )
