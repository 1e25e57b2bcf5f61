"""The outcome of the release gates."""

from collections.abc import Sequence

from alignment.evaluation.gates import GateThresholds
from alignment.report.tables import Table


def build_gate_tables(thresholds: GateThresholds, failed_gates: Sequence[str]) -> list[Table]:
    """Return a note for each failed gate or, if none failed, one that lists the gates that are set."""
    if failed_gates:
        return [Table("The gate failed", note=f"FAILED. {message}") for message in failed_gates]
    descriptions = thresholds.describe_gates()
    return (
        [Table("The gates passed", note=f"Passed the gates: {'; '.join(descriptions)}.")]
        if descriptions
        else []
    )
