"""Release gates: thresholds that the 95% confidence interval of each policy's metrics must clear."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Literal

from alignment.config.arguments import GateArguments
from alignment.evaluation.results import RULE_BASED_MEASURE, MeasureSummary, PairedComparison, PolicySummary
from reward.chat import get_prompt_key
from reward.data import Query
from reward.errors import InputError

GATE_FAILED_EXIT_CODE = 3
# A bootstrap interval has no width if all prompts agree, however few they are. Two exact bounds cover that.
TAIL_PROBABILITY = 0.025  # of one side of a 95% interval
MIN_PROMPT_COUNT = 6  # the fewest for which a sign test can reach `TAIL_PROBABILITY`
MIN_ANSWERED_SHARE = 0.9  # metrics cover only answered rows, so a policy must not skip the hard ones


@dataclass(frozen=True)
class GateThresholds:
    """The thresholds of the gates. None disables a gate.

    Attributes:
        min_win_rate: Minimum win rate against the baseline, under each reward.
        max_regression: Maximum decrease in each reward with no profile, and in the pass rate of the team
            criteria.
        min_gain_over_swapped: The value that each reward's gain over a swapped profile must exceed.
        rejects_worse: Whether a policy fails if the interval of its win rate is entirely under 50%.
    """

    min_win_rate: float | None = None
    max_regression: float | None = None
    min_gain_over_swapped: float | None = None
    rejects_worse: bool = False

    @classmethod
    def from_arguments(cls, args: GateArguments, rejects_worse: bool = False) -> GateThresholds:
        """Return the thresholds that a command's options set."""
        return cls(args.min_win_rate, args.max_regression, args.min_gain_over_swapped, rejects_worse)

    def describe_gates(self) -> list[str]:
        """Return a description of each gate that is set."""
        descriptions = ["not shown to be worse than the baseline"] if self.rejects_worse else []
        for option in fields(GateArguments):
            if getattr(self, option.name) is not None:
                descriptions.append(f"--{option.name} {getattr(self, option.name):g}")
        return descriptions


@dataclass(frozen=True)
class _Gate:
    """A lower bound on one metric of a comparison, which is None if it could not be measured."""

    description: str
    comparison: PairedComparison | None
    metric: Literal["gain", "win_rate"]
    threshold: float
    is_strict: bool = False


def check_held_out_size(thresholds: GateThresholds, held_out: Sequence[Query]) -> None:
    """Reject a gate that no policy can pass on so few held-out prompts.

    Args:
        thresholds: The gates. `rejects_worse` needs no minimum.
        held_out: The prompts that the policies will be compared on.

    Raises:
        InputError: If a gate needs more distinct prompts than `held_out` has, or `min_win_rate` is 1.
    """
    prompt_count = len({get_prompt_key(query.prompt) for query in held_out})
    for option in fields(GateArguments):
        threshold = getattr(thresholds, option.name)
        if threshold is None:
            continue
        required_count = MIN_PROMPT_COUNT
        if option.name == "min_win_rate" and threshold > 0:
            if threshold >= 1:
                raise InputError(
                    f"--min_win_rate must be under 1, which no interval reaches, got {threshold:g}."
                )
            required_count = max(required_count, math.ceil(math.log(TAIL_PROBABILITY, threshold)))
        if prompt_count < required_count:
            raise InputError(
                f"--{option.name} {threshold:g} needs at least {required_count} distinct held-out prompts, "
                f"got {prompt_count}. Raise --held_out or --max_eval_prompts, pass --eval_prompts, or remove "
                "the gate."
            )


def find_failed_gates(summaries: Mapping[str, PolicySummary], thresholds: GateThresholds) -> list[str]:
    """Check every policy except the baseline.

    A gate passes only if the lower bound of its metric's interval clears the threshold. A metric that could
    not be measured, or was measured on fewer than `MIN_PROMPT_COUNT` distinct prompts, fails its gate.

    Args:
        summaries: The output of `summarize_policies`. The first policy is the baseline.
        thresholds: The gates to check.

    Returns:
        One message per failed gate.
    """
    if thresholds == GateThresholds():
        return []
    if not summaries:
        return ["No held-out prompt could be evaluated."]
    has_team_criteria = any(summary["team_criteria"]["mean"] is not None for summary in summaries.values())

    baseline_row_count = next(iter(summaries.values()))["answered"]

    failures = []
    for policy_name, summary in list(summaries.items())[1:]:
        for gate in _build_gates(summary, thresholds, has_team_criteria):
            cause = _find_failure_cause(gate)
            if cause is not None:
                failures.append(f"{policy_name}: its {gate.description} {cause}.")
        if thresholds.rejects_worse:
            failures += [f"{policy_name}: {cause}." for cause in _find_significant_losses(summary)]
        if not _get_reward_measures(summary):
            failures.append(f"{policy_name}: it answered nothing.")
        elif summary["answered"] < MIN_ANSWERED_SHARE * baseline_row_count:
            failures.append(
                f"{policy_name}: it answered only {summary['answered']} of the baseline's "
                f"{baseline_row_count} rows, under {MIN_ANSWERED_SHARE:.0%}."
            )
    return failures


def _find_significant_losses(summary: PolicySummary) -> list[str]:
    causes = []
    for reward_name, measure in _get_reward_measures(summary).items():
        comparison = measure["against_base"]
        if comparison is None:
            causes.append(f"its win rate by {reward_name} could not be measured")
            continue
        upper_bound = comparison["win_rate"]["high"]
        if comparison["prompts"] >= MIN_PROMPT_COUNT and upper_bound is not None and upper_bound < 0.5:
            causes.append(
                f"it is worse than the baseline: its win rate by {reward_name} is "
                f"{comparison['win_rate']['value']:.3f} on {comparison['prompts']} prompts, and the upper "
                f"bound of its 95% interval is {upper_bound:.3f}"
            )
    return causes


def _find_failure_cause(gate: _Gate) -> str | None:
    if gate.comparison is None:
        return "could not be measured"
    estimate = gate.comparison[gate.metric]
    prompt_count = gate.comparison["prompts"]
    lower_bound = estimate["low"]
    if lower_bound is None or prompt_count < MIN_PROMPT_COUNT:
        return (
            f"is {estimate['value']:.3f}, but a gate needs at least {MIN_PROMPT_COUNT} distinct prompts, "
            f"got {prompt_count}"
        )
    if gate.metric == "win_rate":
        # The Clopper-Pearson bound of a policy that wins on every prompt.
        lower_bound = min(lower_bound, TAIL_PROBABILITY ** (1 / prompt_count))
    if lower_bound > gate.threshold or (lower_bound == gate.threshold and not gate.is_strict):
        return None
    relation = "not above" if gate.is_strict else "under"
    return (
        f"is {estimate['value']:.3f} on {prompt_count} prompts, and the lower bound of its 95% interval is "
        f"{lower_bound:.3f}, {relation} {gate.threshold:g}"
    )


def _build_gates(summary: PolicySummary, thresholds: GateThresholds, has_team_criteria: bool) -> list[_Gate]:
    gates = []
    for reward_name, measure in _get_reward_measures(summary).items():
        if thresholds.min_win_rate is not None:
            description = f"win rate by {reward_name}"
            gates.append(_Gate(description, measure["against_base"], "win_rate", thresholds.min_win_rate))
        if thresholds.min_gain_over_swapped is not None:
            description = f"gain by {reward_name} over a swapped profile"
            minimum = thresholds.min_gain_over_swapped
            # Strict, because a policy that ignores the profile has a gain of exactly 0.
            gates.append(_Gate(description, measure["against_swapped"], "gain", minimum, is_strict=True))
        if thresholds.max_regression is not None:
            description = f"gain by {reward_name} with no profile"
            gates.append(
                _Gate(description, measure["without_profile"], "gain", 0 - thresholds.max_regression)
            )
    if thresholds.max_regression is not None and has_team_criteria:
        comparison = summary["team_criteria"]["against_base"]
        gates.append(_Gate("gain on the team's criteria", comparison, "gain", 0 - thresholds.max_regression))
    return gates


def _get_reward_measures(summary: PolicySummary) -> dict[str, MeasureSummary]:
    return {name: measure for name, measure in summary["measures"].items() if name != RULE_BASED_MEASURE}
