"""The results of `train-judge`, and their tables."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict

from alignment.distillation.comparison import JudgeComparison, JudgeMetrics
from alignment.report.tables import Table, format_estimate
from reward.checklist.judges import Judge

# With fewer held-out users or prompts, a bootstrap interval is much too narrow.
MIN_RELIABLE_GROUP_COUNT = 20
# Used if speed was not measured. The student judges everything too, so little is then saved.
MAX_USEFUL_ESCALATION_RATE = 0.8


class SplitResults(TypedDict):
    """The sizes of one split, and the metrics of `teacher`, `student` and `cascade` on it."""

    counts: dict[str, int]
    judges: dict[str, JudgeMetrics]


class DistillationResults(TypedDict):
    """The evaluation entries of `train-judge` in `results.json`.

    Attributes:
        threshold: The cascade's threshold.
        validation: The metrics on the split that selected the threshold.
        test: The metrics on the test split, if there is one.
        milliseconds_per_judgment: The speed of each judge, if it was measured.
    """

    threshold: float
    validation: SplitResults
    test: NotRequired[SplitResults]
    milliseconds_per_judgment: NotRequired[dict[str, float]]


def measure_split(comparison: JudgeComparison, judges: Mapping[str, Judge]) -> SplitResults:
    """Measure each of `judges` on one split."""
    metrics_by_name = {name: comparison.measure_judge(judge) for name, judge in judges.items()}
    return SplitResults(counts=comparison.counts, judges=metrics_by_name)


def build_distillation_tables(results: DistillationResults) -> list[Table]:
    """Return a table for each split, and one of speeds."""
    tables = [_build_split_table("Validation split, which selected the threshold", results["validation"])]
    if "test" in results:
        tables.append(_build_split_table("Test split", results["test"]))
    if "milliseconds_per_judgment" in results:
        milliseconds_by_name = results["milliseconds_per_judgment"]
        rows = []
        for name, milliseconds in milliseconds_by_name.items():
            rows.append(
                (name, f"{milliseconds:,.2f}", f"{milliseconds_by_name['teacher'] / milliseconds:.1f}x")
            )
        tables.append(Table("Speed", ["judge", "ms per judgment", "speedup"], rows))
    return tables


def format_recommendation(results: DistillationResults, judge_name: str) -> str:
    """Return the cascade's threshold, and whether to use the judge `judge_name` instead of its teacher."""
    split = results.get("test", results["validation"])
    escalation_rate = split["judges"]["cascade"]["escalation_rate"]["value"] or 0
    threshold = results["threshold"]
    summary = f"The threshold is {threshold:.3f}, which escalates {escalation_rate:.0%} of the judgments."
    is_faster = escalation_rate <= MAX_USEFUL_ESCALATION_RATE
    if milliseconds := results.get("milliseconds_per_judgment"):
        is_faster = milliseconds["cascade"] < milliseconds["teacher"]
    if is_faster:
        return f"{summary} Use it with --judge {judge_name}"
    return (
        f"{summary} It is no faster than its teacher: keep the teacher as --judge, or train on more "
        "responses, or train a smaller student."
    )


def _build_split_table(title: str, results: SplitResults) -> Table:
    columns = list(results["judges"].values())
    estimates_by_label = {
        "accuracy on votes": [metrics["accuracy"] for metrics in columns],
        "difference from the teacher": [metrics["accuracy_difference"] for metrics in columns],
        "agreement on rankings": [metrics["ranking_agreement"] for metrics in columns],
        "agreement on judgments": [metrics["judgment_agreement"] for metrics in columns],
        "agreement on unseen criteria": [metrics["unseen_criterion_agreement"] for metrics in columns],
        "escalated judgments": [metrics["escalation_rate"] for metrics in columns],
    }
    rows = []
    for label, estimates in estimates_by_label.items():
        rows.append([label, *(format_estimate(estimate, ".1f", 100) for estimate in estimates)])
    counts = results["counts"]
    note = (
        f"In %, with 95% confidence intervals, on {counts['pairs']:,} pairs and {counts['judgments']:,} "
        f"judgments, {counts['judgments_on_unseen_criteria']:,} of them on unseen criteria."
    )
    if counts["groups"] < MIN_RELIABLE_GROUP_COUNT:
        note += (
            f" The split has only {counts['groups']} of the {MIN_RELIABLE_GROUP_COUNT} users or prompts that "
            "reliable intervals need, so these are too narrow or absent."
        )
    return Table(title, ["", *results["judges"]], rows, note)
