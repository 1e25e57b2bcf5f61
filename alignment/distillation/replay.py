"""A judge that replays earlier scores, so that cascades with many thresholds cost one pass of each model."""

from collections.abc import Sequence
from dataclasses import replace

from reward.checklist.judges import Judge, JudgeInput, Verdict
from reward.checklist.judges.caching import judge_with_cache, merge_verdicts
from reward.checklist.judges.protocol import SCORE_COUNT_FAILURE, get_capabilities
from reward.storage.cache import ResultCache


class ReplayJudge:
    """Keeps each judgment in memory, and returns it for any later input with that response and criterion.

    The result cache is no substitute: its key is a whole checklist, of which a cascade escalates a part.

    Args:
        judge: The judge of the inputs that are new.
        cache: The run's result cache, for those inputs.
    """

    def __init__(self, judge: Judge, cache: ResultCache) -> None:
        self.base_judge = judge
        self.fingerprint = judge.fingerprint
        self.capabilities = get_capabilities(judge)
        self._cache = cache
        self._verdicts_by_judgment: dict[JudgeInput, Verdict] = {}

    def judge(self, inputs: Sequence[JudgeInput]) -> list[Verdict]:
        """Return one verdict per input."""
        new_inputs = [judge_input for judge_input in dict.fromkeys(inputs) if self._is_new(judge_input)]
        verdicts = judge_with_cache(self.base_judge, new_inputs, self._cache) if new_inputs else []
        for judge_input, verdict in zip(new_inputs, verdicts, strict=True):
            self._record_verdict(judge_input, verdict)
        return [self._replay_verdict(judge_input) for judge_input in inputs]

    def release(self) -> None:
        """Free the weights until they are next needed."""
        self.base_judge.release()

    def _is_new(self, judge_input: JudgeInput) -> bool:
        return any(judgment not in self._verdicts_by_judgment for judgment in _split_criteria(judge_input))

    def _record_verdict(self, judge_input: JudgeInput, verdict: Verdict) -> None:
        if not verdict.failure and len(verdict.scores) != len(judge_input.criteria):
            verdict = replace(verdict, failure=SCORE_COUNT_FAILURE)
        for index, judgment in enumerate(_split_criteria(judge_input)):
            judgment_verdict = replace(verdict, scores=verdict.scores[index : index + 1])
            self._verdicts_by_judgment.setdefault(judgment, judgment_verdict)

    def _replay_verdict(self, judge_input: JudgeInput) -> Verdict:
        return merge_verdicts(
            [self._verdicts_by_judgment[judgment] for judgment in _split_criteria(judge_input)]
        )


def _split_criteria(judge_input: JudgeInput) -> list[JudgeInput]:
    return [replace(judge_input, criteria=(criterion,)) for criterion in judge_input.criteria]
