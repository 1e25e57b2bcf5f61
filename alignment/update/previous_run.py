"""The run that an update continues."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignment.storage.output_directory import MODEL_DIRECTORY, RESULTS_FILE, RUN_FILE, read_run_file
from alignment.storage.run_files import read_results
from alignment.storage.user_deletion import DELETION_MARKER_FILE
from alignment.training.record import read_training_record
from alignment.update.lineage import Ancestor, Lineage, create_initial_lineage
from reward.errors import InputError

TRAINING_COMMANDS = ("dpo", "grpo")


@dataclass(frozen=True)
class FinishedRun:
    """A finished run of `dpo` or `grpo`.

    Attributes:
        path: The absolute path of its output directory.
        command: The command name.
        results: The content of its `results.json`.
    """

    path: Path
    command: str
    results: dict[str, Any]

    @classmethod
    def open(cls, directory: str | Path) -> FinishedRun:
        """Read the run that `--previous_run` names.

        Raises:
            InputError: If it is not a finished training run, or a `forget` in it has not finished.
        """
        path = Path(directory).resolve()
        if (
            not (path / RUN_FILE).exists()
            or (command := read_run_file(path).command) not in TRAINING_COMMANDS
        ):
            raise InputError(
                f"--previous_run {directory} is not a training run. Pass the output of dpo, grpo or update."
            )
        results = read_results(path)
        if results is None:
            raise InputError(
                f"The run in {directory} has no {RESULTS_FILE}. Repeat its command to finish it."
            )
        if (path / DELETION_MARKER_FILE).exists():
            raise InputError(f"A `forget` in {directory} has not finished. Repeat it, and then the update.")
        return cls(path, command, results)

    @property
    def lineage(self) -> Lineage:
        """The run's lineage. That of a run of release 0.1 is empty."""
        return self.results.get("lineage") or create_initial_lineage()

    def find_accepted_run(self) -> FinishedRun:
        """Return this run or, if it is an update that failed its gates, the run that it did not replace.

        Raises:
            InputError: If that run has been deleted, or trained again.
        """
        baseline = self.lineage["baseline"]
        if baseline is None or not self.results.get("failed_gates"):
            return self
        path = (self.path / baseline["run"]).resolve()
        if not (path / MODEL_DIRECTORY).exists() or _read_training_key(path) != baseline["training_key"]:
            raise InputError(
                f"The run in {self.path} failed its gates against {path}, whose policy is no longer there. "
                "Restore that run, or pass it as --previous_run from its new location."
            )
        return FinishedRun.open(path)

    def describe_as_ancestor(self, descendant: Path) -> Ancestor:
        """Return this run's entry in the lineage of the run in `descendant`."""
        return Ancestor(
            run=os.path.relpath(self.path, descendant), training_key=_read_training_key(self.path)
        )

    def list_lineage_entries(self, descendant: Path) -> list[Ancestor]:
        """Return the entries of this run and its ancestors in the lineage of the run in `descendant`."""
        entries = [self.describe_as_ancestor(descendant)]
        for ancestor in self.lineage["ancestors"]:
            entries.append({**ancestor, "run": os.path.relpath(self.path / ancestor["run"], descendant)})
        return entries


def _read_training_key(run_directory: Path) -> str:
    return read_training_record(run_directory / MODEL_DIRECTORY)["key"]
