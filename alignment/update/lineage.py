"""The lineage that a training run records."""

from pathlib import Path
from typing import Literal, TypedDict

from alignment.storage.output_directory import RUN_FILE

type StartingPoint = Literal["previous", "base"]


class Ancestor(TypedDict):
    """An earlier run.

    Attributes:
        run: Its output directory, relative to that of the run that records it.
        training_key: The `key` in its `model/training.json`, which identifies its weights.
    """

    run: str
    training_key: str


class Lineage(TypedDict):
    """The value of `lineage` in a training run's `results.json`.

    Attributes:
        ancestors: The runs whose data this one continues, most recent first.
        baseline: The run whose policy this one was compared with. None unless the run is an update.
        started_from: Whether training started from the baseline's weights, or from the base model.
        forgotten_users: The number of deleted users that this run knew of, and left out.
        weights_reflect_forgotten_users: Whether it started from weights that were trained on one of them.
    """

    ancestors: list[Ancestor]
    baseline: Ancestor | None
    started_from: StartingPoint
    forgotten_users: int
    weights_reflect_forgotten_users: bool


def create_initial_lineage(forgotten_user_count: int = 0) -> Lineage:
    """Return the lineage of a run that is not an update."""
    return Lineage(
        ancestors=[],
        baseline=None,
        started_from="base",
        forgotten_users=forgotten_user_count,
        weights_reflect_forgotten_users=False,
    )


def list_existing_ancestors(directory: Path, lineage: Lineage | None) -> list[Path]:
    """Return the ancestors of the run in `directory` that still exist, most recent first."""
    ancestors = lineage["ancestors"] if lineage else []
    paths = [(directory.resolve() / ancestor["run"]).resolve() for ancestor in ancestors]
    return [path for path in paths if (path / RUN_FILE).exists()]
