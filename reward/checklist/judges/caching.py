"""Judging through a `ResultCache`, so that no judgment is computed twice."""

from collections.abc import Sequence
from itertools import chain, groupby, islice
from operator import attrgetter
from typing import TypedDict

from reward.checklist.judges.protocol import Judge, JudgeInput, Verdict, call_judge, get_capabilities
from reward.counters import Counters
from reward.storage.cache import ResultCache

INPUTS_PER_SHARD = 32


class _CachedVerdict(TypedDict):
    scores: list[float]
    cuts: Sequence[str]


def judge_with_cache(
    judge: Judge,
    inputs: Sequence[JudgeInput],
    cache: ResultCache,
    batched: bool = True,
    counters: Counters | None = None,
) -> list[Verdict]:
    """Judge the inputs that `cache` lacks, and cache their verdicts. Failures are not cached.

    Args:
        judge: The judge.
        inputs: The responses to judge.
        cache: The cache.
        batched: Whether several responses may share a call to `judge`. If False, scores do not depend on
            batch composition, so every rank computes the same values even in bfloat16.
        counters: As in `call_judge`. Cached judgments are not counted.

    Returns:
        One verdict per input, in order.
    """
    failed_verdicts: dict[JudgeInput, Verdict] = {}

    def get_cache_key(entry: JudgeInput) -> tuple[str, JudgeInput]:
        return judge.fingerprint, entry

    def compute_shard(shard: list[JudgeInput]) -> list[_CachedVerdict | None]:
        judge_shard = call_judge if batched else _judge_each_response
        shard_verdicts = judge_shard(judge, shard, counters)
        records: list[_CachedVerdict | None] = []
        for entry, verdict in zip(shard, shard_verdicts, strict=True):
            if verdict.failure:
                failed_verdicts[entry] = verdict
                records.append(None)
            else:
                records.append({"scores": [float(score) for score in verdict.scores], "cuts": verdict.cuts})
        return records

    entries_per_input = [_split_into_cache_entries(judge, judge_input) for judge_input in inputs]
    entries = list(chain.from_iterable(entries_per_input))
    shard_size = INPUTS_PER_SHARD * max(map(len, entries_per_input), default=1)
    records = cache.get_or_compute("judgments", entries, get_cache_key, compute_shard, shard_size)

    verdicts = []
    for entry, record in zip(entries, records, strict=True):
        if record:
            verdicts.append(Verdict(tuple(record["scores"]), cuts=tuple(record["cuts"])))
        else:
            verdicts.append(failed_verdicts[entry])
    verdict_iterator = iter(verdicts)
    return [merge_verdicts(list(islice(verdict_iterator, len(group)))) for group in entries_per_input]


def _split_into_cache_entries(judge: Judge, judge_input: JudgeInput) -> list[JudgeInput]:
    if not get_capabilities(judge).response_only:
        return [judge_input]
    # The score depends on one response and one criterion, so every checklist with both can reuse it.
    return [JudgeInput("", "", judge_input.response, (criterion,)) for criterion in judge_input.criteria]


def _judge_each_response(judge: Judge, inputs: list[JudgeInput], counters: Counters | None) -> list[Verdict]:
    verdicts = []
    for _, group in groupby(inputs, key=attrgetter("profile", "query", "response")):
        verdicts.extend(call_judge(judge, list(group), counters))
    return verdicts


def merge_verdicts(verdicts: list[Verdict]) -> Verdict:
    """Concatenate the verdicts on one response's criteria. Any failure makes the result a failure."""
    scores: list[float] = []
    truncated_fields: list[str] = []
    for verdict in verdicts:
        scores.extend(verdict.scores)
        truncated_fields.extend(verdict.cuts)
    first_failure = next((verdict.failure for verdict in verdicts if verdict.failure), None)
    return Verdict(tuple(scores), first_failure, tuple(dict.fromkeys(truncated_fields)))
