"""The counters of `train-judge`."""

from reward.counters import CounterId


class DistillationCounter(CounterId):
    """The counters of distillation. The values are stored labels: do not change them."""

    RESPONSES = "{} responses"
    JUDGMENTS = "{} judgments"
    RESPONSES_OVER_LIMIT = "{} responses over the limit"
    RESPONSES_HELD_OUT = "rows of --responses left out: a held-out user or prompt"
    RESPONSES_DROPPED = "responses dropped: {}"
    RESPONSES_ON_CATALOG = "responses judged on the catalog: no criterion of theirs needs a judge"
    PAIRS_DROPPED = "{} pairs left out: a response failed, was dropped or is over the limit"
    TEACHER_FAILURES = "responses that the teacher failed on: {}"
    TEACHER_TRUNCATIONS = "responses with a cut {} for the teacher"
    STUDENT_TRUNCATIONS = "training responses with a cut {} for the student"
