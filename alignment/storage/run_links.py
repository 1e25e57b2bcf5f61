"""The links between the runs of a lineage, which let a deletion in one run reach the others.

Each run has one file in `linked-runs/` for each other run, with a relative path. Only a link that both runs
record is followed, so a copied run, or an unrelated one at a recorded path, is linked to nothing.
"""

import os
from pathlib import Path

from alignment.storage.output_directory import LINKS_DIRECTORY, RUN_FILE
from reward.hashing import compute_hash
from reward.storage.artifacts import check_format
from reward.storage.atomic_io import DamagedFileError, write_json

FORMAT_VERSION = 1


def link_runs(first_run: Path, second_run: Path) -> None:
    """Record each run in the other. It needs no lock, because each link has its own file.

    Raises:
        OSError: If either directory is not writable.
    """
    for source, target in ((first_run, second_run), (second_run, first_run)):
        relative_path = os.path.relpath(target.resolve(), source.resolve())
        content = {"format": FORMAT_VERSION, "run": relative_path}
        write_json(source / LINKS_DIRECTORY / f"{compute_hash(relative_path)}.json", content)


def list_recorded_runs(run: Path) -> list[Path]:
    """Return the existing runs at the paths that `run` records, whether or not they record `run`.

    Raises:
        InputError: If a link is damaged or has another format version.
    """
    recorded_runs = set()
    for path in (run / LINKS_DIRECTORY).glob("[!.]*.json"):
        relative_path = check_format(path, FORMAT_VERSION).get("run")
        if not isinstance(relative_path, str):
            raise DamagedFileError(path, "it has no `run` key", "Restore it, or delete it.")
        recorded_runs.add((run.resolve() / relative_path).resolve())
    return sorted(path for path in recorded_runs if (path / RUN_FILE).exists())


def list_linked_runs(run: Path) -> list[Path]:
    """Return the absolute path of every other run that is reachable through links that both ends record."""
    reached_runs = [run.resolve()]
    for source in reached_runs:  # A breadth-first search: the loop extends the list.
        for target in list_recorded_runs(source):
            if target not in reached_runs and source in list_recorded_runs(target):
                reached_runs.append(target)
    return sorted(reached_runs[1:])
