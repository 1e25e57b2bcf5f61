"""Scores responses on criteria: with the judge, or with a criterion's own measure or probe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from reward.checklist.checklist import Criterion
from reward.checklist.judges import JudgeInput, Verdict
from reward.checklist.judges.protocol import SCORE_COUNT_FAILURE
from reward.checklist.probe import apply_probe, compute_features
from reward.checklist.style import apply_measure
from reward.models.embedding import Embedder

JudgeFunction = Callable[[Sequence[JudgeInput]], list[Verdict]]


@dataclass(frozen=True)
class ScoringInput:
    """One response to score on some criteria."""

    profile: str = field(repr=False)
    query: str = field(repr=False)
    response: str = field(repr=False)
    criteria: tuple[Criterion, ...] = field(repr=False)

    def to_judge_input(self) -> JudgeInput:
        """Return the input for the judge, with the distinct criteria that need one."""
        statements = dict.fromkeys(criterion.criterion for criterion in self.criteria if criterion.is_judged)
        return JudgeInput(self.profile, self.query, self.response, tuple(statements))


def score_criteria(inputs: Sequence[ScoringInput], judge: JudgeFunction, embedder: Embedder) -> list[Verdict]:
    """Score each response on each of its criteria, before `avoid` is applied.

    Args:
        inputs: The responses and their criteria.
        judge: Scores the criteria that have neither a measure nor a probe.
        embedder: The embedder that probes read.

    Returns:
        One verdict per input, with a score per criterion.
    """
    judge_inputs = [scoring_input.to_judge_input() for scoring_input in inputs]
    distinct_inputs = [judge_input for judge_input in dict.fromkeys(judge_inputs) if judge_input.criteria]
    verdicts = dict(zip(distinct_inputs, judge(distinct_inputs) if distinct_inputs else [], strict=True))

    probed = [item.response for item in inputs if any(criterion.probe for criterion in item.criteria)]
    probed = list(dict.fromkeys(probed))
    features_by_response = dict(zip(probed, compute_features(probed, embedder), strict=True))
    truncated_responses = set(filter(embedder.is_truncated, probed))
    combined_verdicts = []
    for scoring_input, judge_input in zip(inputs, judge_inputs, strict=True):
        verdict = verdicts.get(judge_input, Verdict())
        has_probe = any(criterion.probe for criterion in scoring_input.criteria)
        if has_probe and scoring_input.response in truncated_responses:
            verdict = replace(verdict, cuts=(*verdict.cuts, "embedding"))
        combined_verdicts.append(_combine_scores(scoring_input, judge_input, verdict, features_by_response))
    return combined_verdicts


def _combine_scores(
    scoring_input: ScoringInput,
    judge_input: JudgeInput,
    verdict: Verdict,
    features_by_response: dict[str, np.ndarray],
) -> Verdict:
    if verdict.failure:
        return verdict
    if len(verdict.scores) != len(judge_input.criteria):
        return Verdict(failure=SCORE_COUNT_FAILURE, cuts=verdict.cuts)
    judged_scores = dict(zip(judge_input.criteria, verdict.scores, strict=True))
    scores = []
    for criterion in scoring_input.criteria:
        if criterion.probe:
            scores.append(apply_probe(criterion.probe, features_by_response[scoring_input.response]))
        elif criterion.measure:
            scores.append(apply_measure(criterion.measure, scoring_input.response))
        else:
            scores.append(judged_scores[criterion.criterion] ** criterion.exponent)
    return Verdict(tuple(scores), cuts=verdict.cuts)
