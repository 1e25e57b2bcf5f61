import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward import ChecklistReward
from reward.checklist.judges import CascadeJudge, JudgeInput, Verdict
from reward.errors import InputError


class TableJudge:
    """Scores each criterion from a table, and fails on a criterion that it lacks."""

    def __init__(self, scores_by_criterion):
        self.scores_by_criterion = scores_by_criterion
        self.fingerprint = repr(scores_by_criterion)
        self.judged_criteria = []

    def judge(self, inputs):
        verdicts = []
        for judge_input in inputs:
            self.judged_criteria += judge_input.criteria
            scores = tuple(map(self.scores_by_criterion.get, judge_input.criteria))
            verdicts.append(Verdict(failure="unknown criterion") if None in scores else Verdict(scores))
        return verdicts

    def release(self):
        pass


def create_input(*criteria):
    return JudgeInput("", "query", "response", criteria)


def test_only_uncertain_criteria_reach_the_teacher():
    teacher = TableJudge({"a": 0.11, "b": 0.22, "c": 0.33, "d": 0.44})
    cascade = CascadeJudge(TableJudge({"a": 0.95, "b": 0.6, "c": 0.02, "d": 0.3}), teacher, threshold=0.8)
    verdicts = cascade.judge([create_input("a", "b", "c", "d"), create_input("c")])
    assert verdicts == [
        Verdict((0.95, 0.22, 0.02, 0.44), escalation_count=2),
        Verdict((0.02,), escalation_count=0),
    ]
    assert teacher.judged_criteria == ["b", "d"]


@pytest.mark.parametrize(("threshold", "expected"), [(0, (0.0, 0.5, 1.0)), (1, (0.1, 0.2, 0.3))])
def test_extreme_thresholds_give_the_student_or_the_teacher(threshold, expected):
    student = TableJudge({"a": 0.0, "b": 0.5, "c": 1.0})
    cascade = CascadeJudge(student, TableJudge({"a": 0.1, "b": 0.2, "c": 0.3}), threshold)
    [verdict] = cascade.judge([create_input("a", "b", "c")])
    assert verdict.scores == expected


def test_teacher_failure_is_not_replaced_by_the_student_score():
    cascade = CascadeJudge(TableJudge({"a": 0.99, "b": 0.5}), TableJudge({}), threshold=0.8)
    failed, confident = cascade.judge([create_input("a", "b"), create_input("a")])
    assert failed == Verdict(failure="unknown criterion", escalation_count=1)
    assert confident.scores == (0.99,)


def test_student_failure_goes_to_the_teacher():
    cascade = CascadeJudge(TableJudge({}), TableJudge({"a": 0.1, "b": 0.2}), threshold=0)
    assert cascade.judge([create_input("a", "b")]) == [Verdict((0.1, 0.2), escalation_count=2)]


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8), st.floats(0, 1))
def test_verdict_does_not_depend_on_the_batch(student_scores, threshold):
    student = TableJudge({str(index): score for index, score in enumerate(student_scores)})
    cascade = CascadeJudge(student, TableJudge(dict.fromkeys(student.scores_by_criterion, 0.25)), threshold)
    inputs = [create_input(criterion, "0") for criterion in student.scores_by_criterion]
    assert cascade.judge(inputs) == [cascade.judge([judge_input])[0] for judge_input in inputs]


@pytest.mark.parametrize(("cache_scores", "call_count"), [(False, 2), (True, 1)])
def test_reward_counts_the_escalations_that_are_not_cached(cache_scores, call_count):
    cascade = CascadeJudge(TableJudge({"a": 1.0, "b": 0.5, "c": 1.0}), TableJudge({"b": 0.4}), threshold=0.8)
    reward = ChecklistReward(cascade, quality_floor=False, cache_scores=cache_scores)
    for _ in range(2):
        assert reward(["query"], ["response"], checklist=[["a", "b", "c"]]) == [pytest.approx(0.8)]
    assert reward.counts["judgments by the cascade"] == 3 * call_count
    assert reward.counts["judgments escalated to the teacher"] == call_count


@pytest.mark.parametrize("threshold", [-0.1, 1.1, float("nan")])
def test_threshold_out_of_range_is_rejected(threshold):
    with pytest.raises(InputError, match="`threshold` must be from 0 to 1"):
        CascadeJudge(TableJudge({}), TableJudge({}), threshold)
