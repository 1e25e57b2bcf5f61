"""The speed of the teacher, the student and the cascade, on the same inputs."""

import time
from collections.abc import Mapping, Sequence
from itertools import batched

from reward.checklist.judges import Judge, JudgeInput
from reward.storage.cache import ResultCache

TIMING_BATCH_SIZE = 32


def measure_speed(
    judges: Mapping[str, Judge], inputs: Sequence[JudgeInput], cache: ResultCache
) -> dict[str, float]:
    """Time judges on uncached judgments. They alternate by batch, so that other load affects them equally.

    Args:
        judges: The judges, by name.
        inputs: The responses to judge. There must be at least one.
        cache: Stores the result, so that a repeated command does not pay the teacher again.

    Returns:
        The wall-clock milliseconds per judgment of each judge, without the time to load its weights.
    """

    def time_judges(_: object) -> list[dict[str, float]]:
        seconds_by_name = dict.fromkeys(judges, 0.0)
        for judge in judges.values():
            judge.judge(inputs[:1])
        for batch in batched(inputs, TIMING_BATCH_SIZE):
            for name, judge in judges.items():
                start_time = time.perf_counter()
                judge.judge(batch)
                seconds_by_name[name] += time.perf_counter() - start_time
        judgment_count = sum(len(judge_input.criteria) for judge_input in inputs)
        return [{name: 1000 * seconds / judgment_count for name, seconds in seconds_by_name.items()}]

    key = ([judge.fingerprint for judge in judges.values()], list(inputs))
    milliseconds_by_name: dict[str, float]
    [milliseconds_by_name] = cache.get_or_compute(
        "timings", [key], lambda item: item, time_judges, shard_size=1
    )
    return milliseconds_by_name
