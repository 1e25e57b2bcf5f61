"""A cascade: a fast student judge scores every criterion, and its teacher replaces the uncertain scores."""

from collections.abc import Sequence
from dataclasses import replace

from reward.checklist.judges.protocol import (
    SCORE_COUNT_FAILURE,
    Judge,
    JudgeCapabilities,
    JudgeInput,
    Verdict,
    call_judge,
    get_capabilities,
)
from reward.errors import InputError
from reward.hashing import compute_hash


def compute_confidence(score: float) -> float:
    """Return the probability of the more likely answer, from 0.5 to 1."""
    return max(score, 1 - score)


class CascadeJudge:
    """Scores with a student, and escalates each judgment that is below a confidence threshold to a teacher.

    A judgment is one response on one criterion. Whether it is escalated depends only on the student's score
    for it, so no score depends on the batch. If the student fails on an input, the teacher judges all of its
    criteria. If the teacher fails, the verdict is a failure: the student's score never replaces it.

    Args:
        student: The judge that scores every input.
        teacher: The judge of the escalated criteria. A model's weights load at the first escalation.
        threshold: A student's score `s` is kept if `max(s, 1 - s) > threshold`. 1 escalates every judgment,
            and a value below 0.5 only the student's failures.

    Raises:
        InputError: If `threshold` is not from 0 to 1.
    """

    def __init__(self, student: Judge, teacher: Judge, threshold: float) -> None:
        if not 0 <= threshold <= 1:
            raise InputError(f"`threshold` must be from 0 to 1, got {threshold!r}.")
        self.student = student
        self.teacher = teacher
        self.threshold = threshold
        teacher_capabilities = get_capabilities(teacher)
        self.capabilities = JudgeCapabilities(
            response_only=teacher_capabilities.response_only and get_capabilities(student).response_only,
            language_model=teacher_capabilities.language_model,
        )
        self.fingerprint = compute_hash("cascade", student.fingerprint, teacher.fingerprint, threshold)

    def judge(self, inputs: Sequence[JudgeInput]) -> list[Verdict]:
        """Return one verdict per input, with the number of escalated criteria as `escalation_count`."""
        verdicts = [replace(verdict, escalation_count=0) for verdict in call_judge(self.student, inputs)]
        criterion_indices_by_input = {}
        teacher_inputs = []
        for index, (judge_input, verdict) in enumerate(zip(inputs, verdicts, strict=True)):
            criterion_indices = self._select_escalations(judge_input, verdict)
            if criterion_indices:
                criterion_indices_by_input[index] = criterion_indices
                criteria = tuple(judge_input.criteria[position] for position in criterion_indices)
                teacher_inputs.append(replace(judge_input, criteria=criteria))
        if not teacher_inputs:
            return verdicts

        teacher_verdicts = call_judge(self.teacher, teacher_inputs)
        for index, teacher_verdict in zip(criterion_indices_by_input, teacher_verdicts, strict=True):
            verdicts[index] = _replace_scores(
                inputs[index], verdicts[index], criterion_indices_by_input[index], teacher_verdict
            )
        return verdicts

    def release(self) -> None:
        """Free the weights of both judges until they are next needed."""
        self.student.release()
        self.teacher.release()

    def _select_escalations(self, judge_input: JudgeInput, verdict: Verdict) -> list[int]:
        """Return the indices of the criteria that the teacher must judge."""
        if len(verdict.scores) != len(judge_input.criteria):  # A failed verdict has no scores.
            return list(range(len(judge_input.criteria)))
        confidences = map(compute_confidence, verdict.scores)
        return [index for index, confidence in enumerate(confidences) if confidence <= self.threshold]


def _replace_scores(
    judge_input: JudgeInput, student_verdict: Verdict, indices: Sequence[int], teacher_verdict: Verdict
) -> Verdict:
    """Return the student's verdict with the teacher's scores at `indices`."""
    escalation_count = len(indices)
    if not teacher_verdict.failure and len(teacher_verdict.scores) != escalation_count:
        teacher_verdict = replace(teacher_verdict, failure=SCORE_COUNT_FAILURE)
    if teacher_verdict.failure or escalation_count == len(judge_input.criteria):
        return replace(teacher_verdict, escalation_count=escalation_count)

    scores = list(student_verdict.scores)
    for index, score in zip(indices, teacher_verdict.scores, strict=True):
        scores[index] = score
    truncated_fields = tuple(dict.fromkeys((*student_verdict.cuts, *teacher_verdict.cuts)))
    return Verdict(tuple(scores), cuts=truncated_fields, escalation_count=escalation_count)
