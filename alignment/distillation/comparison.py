"""A judge against its teacher on held-out examples, and the selection of the cascade's threshold."""

from collections.abc import Collection, Hashable, Sequence
from itertools import compress
from typing import TypedDict

import numpy as np

from alignment.distillation.examples import Example, ExampleSet
from reward import ChecklistReward
from reward.chat import get_prompt_key
from reward.checklist.judges import CascadeJudge, Judge
from reward.checklist.judges.cascade import compute_confidence
from reward.checklist.weighting import PASS_THRESHOLD
from reward.data.splits import SplitBy
from reward.evaluation.accuracy import compute_outcomes
from reward.evaluation.intervals import Estimate, bootstrap_mean, bootstrap_two_way

# The fractions of the validation judgments that the candidate thresholds escalate, besides none and all.
ESCALATION_RATES = (0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


class JudgeMetrics(TypedDict):
    """One judge on one split, as fractions. An estimate's value is None if it has no data.

    Attributes:
        accuracy: How often the reward ranks a vote's chosen response first. A tie counts as half.
        accuracy_difference: The paired difference of `accuracy` from the teacher's.
        ranking_agreement: How often the reward ranks a vote's responses as it does with the teacher.
        judgment_agreement: How often a score is on the same side of 0.5 as the teacher's.
        unseen_criterion_agreement: `judgment_agreement` on the criteria that no training example has.
        mean_absolute_error: The mean distance of a score from the teacher's.
        escalation_rate: The fraction of the judgments that went to the teacher.
        failed_judgments: The number of judgments that failed, which the agreements count as errors.
    """

    accuracy: Estimate
    accuracy_difference: Estimate
    ranking_agreement: Estimate
    judgment_agreement: Estimate
    unseen_criterion_agreement: Estimate
    mean_absolute_error: Estimate
    escalation_rate: Estimate
    failed_judgments: int


class JudgeComparison:
    """Measures judges on the checklists and the labels of one split.

    Args:
        example_set: The labeled examples.
        reward: The reward whose judge is replaced by each measured one.
        teacher: The judge that labeled the examples.
        training_criteria: The criteria that the student was trained on.
        split_by: What is held out, and therefore what the confidence intervals resample.
    """

    def __init__(
        self,
        example_set: ExampleSet,
        reward: ChecklistReward,
        teacher: Judge,
        training_criteria: Collection[str],
        split_by: SplitBy,
    ) -> None:
        self.examples = example_set.examples
        self.teacher = teacher
        self._pairs = example_set.pairs
        self._reward = reward
        self._split_by = split_by
        self._example_per_judgment = []
        teacher_scores: list[float] = []
        is_unseen = []
        for example in self.examples:
            teacher_scores += example.teacher_scores
            for criterion in example.judge_input.criteria:
                self._example_per_judgment.append(example)
                is_unseen.append(criterion not in training_criteria)
        self._teacher_scores = np.array(teacher_scores)
        self._is_unseen = np.array(is_unseen, dtype=bool)
        self._teacher_outcomes = self._compute_outcomes(teacher)

    @property
    def counts(self) -> dict[str, int]:
        """The sizes of the split. `groups` counts the users or prompts that the intervals resample."""
        return {
            "groups": len(set(self._list_groups(self.examples))),
            "pairs": len(self._pairs),
            "judgments": len(self._teacher_scores),
            "judgments_on_unseen_criteria": int(self._is_unseen.sum()),
        }

    def measure_judge(self, judge: Judge) -> JudgeMetrics:
        """Return the accuracy of `judge`, and its agreement with the teacher."""
        scores: list[float] = []
        escalation_rates = []
        verdicts = judge.judge([example.judge_input for example in self.examples])
        for example, verdict in zip(self.examples, verdicts, strict=True):
            criterion_count = len(example.teacher_scores)
            scores += verdict.scores or [np.nan] * criterion_count
            escalation_rates += [(verdict.escalation_count or 0) / criterion_count] * criterion_count
        is_failed = np.isnan(scores)
        has_same_answer = (np.array(scores) >= PASS_THRESHOLD) == (self._teacher_scores >= PASS_THRESHOLD)
        is_agreed = has_same_answer & ~is_failed

        outcomes = self._compute_outcomes(judge)
        chosen_examples = [chosen for chosen, _ in self._pairs]
        judged_examples = self._example_per_judgment
        return JudgeMetrics(
            accuracy=self._estimate_mean(outcomes, chosen_examples),
            accuracy_difference=self._estimate_mean(outcomes - self._teacher_outcomes, chosen_examples),
            ranking_agreement=self._estimate_mean(outcomes == self._teacher_outcomes, chosen_examples),
            judgment_agreement=self._estimate_mean(is_agreed, judged_examples),
            unseen_criterion_agreement=self._estimate_mean(
                np.where(self._is_unseen, is_agreed, np.nan), judged_examples
            ),
            mean_absolute_error=self._estimate_mean(np.abs(self._teacher_scores - scores), judged_examples),
            escalation_rate=self._estimate_mean(np.array(escalation_rates), judged_examples),
            failed_judgments=int(is_failed.sum()),
        )

    def _compute_outcomes(self, judge: Judge) -> np.ndarray:
        """Return the result of `compute_outcomes` for each pair, with `judge` as the reward's judge."""
        examples = [example for pair in self._pairs for example in pair]
        rows = [example.task.to_row() for example in examples]
        reward = self._reward.replace_judge(judge)
        with reward.disable_score_cache():
            rewards = reward(
                [row["prompt"] for row in rows],
                [example.judge_input.response for example in examples],
                checklist=[row["checklist"] for row in rows],
                profile=[row["profile"] for row in rows],
            )
        return compute_outcomes(np.array(rewards, dtype=float).reshape(-1, 2))

    def _estimate_mean(self, values: np.ndarray, examples: Sequence[Example]) -> Estimate:
        """Estimate the mean of the values that are not NaN, each of which belongs to one of `examples`."""
        is_included = ~np.isnan(values)
        included_examples = list(compress(examples, is_included))
        groups = self._list_groups(included_examples)
        if self._split_by == "both":
            user_ids = [example.task.query.user_id for example in included_examples]
            return bootstrap_two_way(values[is_included], user_ids, groups)
        return bootstrap_mean(values[is_included], groups)

    def _list_groups(self, examples: Sequence[Example]) -> list[Hashable]:
        """Return each example's user if only users are held out, and otherwise its prompt."""
        queries = [example.task.query for example in examples]
        if self._split_by == "user":
            return [query.user_id for query in queries]
        return [get_prompt_key(query.prompt) for query in queries]


def meets_requirements(metrics: JudgeMetrics, max_accuracy_drop: float, min_agreement: float) -> bool:
    """Return whether a judge is close enough to its teacher. A metric that has no data is not tested."""
    requirements = [
        (metrics["accuracy_difference"], -max_accuracy_drop),
        (metrics["ranking_agreement"], min_agreement),
        (metrics["judgment_agreement"], min_agreement),
    ]
    return all(
        estimate["value"] is None or estimate["value"] >= minimum for estimate, minimum in requirements
    )


def select_threshold(
    validation: JudgeComparison, student: Judge, max_accuracy_drop: float, min_agreement: float
) -> float:
    """Find the cascade that escalates the fewest judgments, among those that are close enough to the teacher.

    Args:
        validation: The validation split.
        student: The trained student.
        max_accuracy_drop: The accuracy that the cascade may lose, as a fraction.
        min_agreement: The minimum of both `ranking_agreement` and `judgment_agreement`.

    Returns:
        The `threshold` of `CascadeJudge`: 0 if the student suffices, and 1 if only the teacher does.
    """
    confidences: list[float] = []
    for verdict in student.judge([example.judge_input for example in validation.examples]):
        confidences += map(compute_confidence, verdict.scores)
    quantiles = np.quantile(confidences, ESCALATION_RATES).tolist() if confidences else []
    for threshold in sorted({0.0, *quantiles}):
        metrics = validation.measure_judge(CascadeJudge(student, validation.teacher, threshold))
        if meets_requirements(metrics, max_accuracy_drop, min_agreement):
            return threshold
    return 1.0
