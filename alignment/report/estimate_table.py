"""The table of `check`'s estimate."""

from alignment.estimate.estimator import Estimate
from alignment.report.tables import Table, format_number
from alignment.run.usage import TOTAL_KEY

SECONDS_BY_UNIT = {"days": 86_400, "h": 3600, "min": 60}


def build_estimate_table(estimate: Estimate) -> Table:
    """Build the table of each stage's tokens, time and GPU memory. Its note says what they rest on."""
    total = estimate["stages"][TOTAL_KEY]
    rows = []
    for name, stage in estimate["stages"].items():
        row = [name, format_count(stage["tokens"]), format_duration(stage["seconds"])]
        if total["gpu_gigabytes"]:
            row.append(format_number(stage["gpu_gigabytes"], ".0f"))
        rows.append(row)
    header = ["stage", "tokens", "time", *(["GB per GPU"] if total["gpu_gigabytes"] else [])]
    model_tokens = [f"{name} {format_count(count)}" for name, count in total["tokens_by_model"].items()]
    lines = [f"Warning: {warning}" for warning in estimate["warnings"]]
    lines += [f"Tokens by model: {', '.join(model_tokens)}.", "The estimate rests on:"]
    lines += [f"- {sentence}" for sentence in estimate["basis"]]
    return Table(f"Estimate for `{estimate['command']}`", header, rows, "\n".join(lines))


def format_count(count: int) -> str:
    """Format a count with two significant digits, such as "130,000"."""
    return f"{float(f'{count:.2g}'):,.0f}"


def format_duration(seconds: float) -> str:
    """Format a duration in the largest unit of which it has at least two."""
    for unit, unit_seconds in SECONDS_BY_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{seconds:.0f} s"
