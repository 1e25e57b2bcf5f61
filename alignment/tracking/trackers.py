"""One class per tracking library. Each library is optional, and is imported only if it is used."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from alignment.report.tables import Table

DEFAULT_PROJECT = "personal-align"
MLFLOW_INVALID_KEY_PATTERN = re.compile(r"[^\w\-. /]|\.\.|//", re.ASCII)


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker needs to start a run.

    Attributes:
        name: The run's display name.
        config: The option values to record.
        event_directory: The directory of TensorBoard's event files.
    """

    name: str
    config: Mapping[str, object]
    event_directory: Path


class Tracker(Protocol):
    """An open run of a tracking library."""

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Record numbers at an optimizer step."""

    def log_text(self, key: str, text: str) -> None:
        """Record a short value of the whole run."""

    def log_table(self, key: str, table: Table) -> None:
        """Record a table of the report."""

    def close(self, is_failed: bool) -> None:
        """Flush and end the run."""


class TensorBoardTracker:
    """Writes event files to the run's directory, or to `TENSORBOARD_LOGGING_DIR`."""

    def __init__(self, run: TrackedRun) -> None:
        from torch.utils.tensorboard import SummaryWriter

        directory = Path(os.environ.get("TENSORBOARD_LOGGING_DIR") or run.event_directory).expanduser()
        self._writer = SummaryWriter(directory)
        rows = [(name, str(value)) for name, value in run.config.items()]
        self.log_table("config", Table("Options", ["option", "value"], rows))

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Record scalars."""
        for key, value in metrics.items():
            self._writer.add_scalar(key, value, step)
        self._writer.flush()

    def log_text(self, key: str, text: str) -> None:
        """Record text."""
        self._writer.add_text(key, text)

    def log_table(self, key: str, table: Table) -> None:
        """Record a table as Markdown text."""
        self._writer.add_text(key, format_markdown_table(table))

    def close(self, is_failed: bool) -> None:
        """Close the event file. TensorBoard has no run status."""
        self._writer.close()


class WandbTracker:
    """Logs to the Weights & Biases project `WANDB_PROJECT`."""

    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # By default, wandb uploads the console output, the command line and uncommitted changes.
        settings = wandb.Settings(
            console="off", x_disable_meta=True, disable_git=True, save_code=False, disable_job_creation=True
        )
        project = os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT)
        self._run = wandb.init(project=project, name=run.name, config=dict(run.config), settings=settings)
        self._run.define_metric("*", step_metric="train/global_step")
        self._table_class = wandb.Table

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Record a history row. wandb's own step must increase, so `step` is a metric."""
        self._run.log({**metrics, "train/global_step": step})

    def log_text(self, key: str, text: str) -> None:
        """Record a summary value."""
        self._run.summary[key] = text

    def log_table(self, key: str, table: Table) -> None:
        """Record a table, and its title and note as a summary value."""
        if table.rows:
            self._run.log({key: self._table_class(list(table.header), list(map(list, table.rows)))})
        self.log_text(f"{key}_caption", f"{table.title}. {table.note}".strip())

    def close(self, is_failed: bool) -> None:
        """Finish the run."""
        self._run.finish(exit_code=int(is_failed))


class MlflowTracker:
    """Logs to the MLflow experiment `MLFLOW_EXPERIMENT_NAME`, at `MLFLOW_TRACKING_URI`."""

    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._mlflow = mlflow
        mlflow.start_run(run_name=run.name)
        mlflow.log_params(dict(run.config))

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Record metrics in the background, so that an unavailable server does not stop the training."""
        valid_metrics = {MLFLOW_INVALID_KEY_PATTERN.sub("_", key): value for key, value in metrics.items()}
        self._mlflow.log_metrics(valid_metrics, step, synchronous=False)

    def log_text(self, key: str, text: str) -> None:
        """Record a tag."""
        self._mlflow.set_tag(key, text)

    def log_table(self, key: str, table: Table) -> None:
        """Record a table as a Markdown artifact."""
        self._mlflow.log_text(format_markdown_table(table), f"{key}.md")

    def close(self, is_failed: bool) -> None:
        """Wait for the background requests, and end the run."""
        self._mlflow.flush_async_logging()
        self._mlflow.end_run("FAILED" if is_failed else "FINISHED")


# By their name in `--report_to`.
TRACKER_CLASSES: dict[str, Callable[[TrackedRun], Tracker]] = {
    "tensorboard": TensorBoardTracker,
    "wandb": WandbTracker,
    "mlflow": MlflowTracker,
}


def format_markdown_table(table: Table) -> str:
    """Format a table with its title and note."""
    lines = []
    if table.rows:
        for row in (table.header, ["---"] * len(table.header), *table.rows):
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |")
    return "\n\n".join(filter(None, [table.title, "\n".join(lines), table.note]))
