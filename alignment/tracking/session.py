"""One tracked run per command, which receives only numbers, option values and the report's tables.

transformers' callbacks for these libraries are not used: they track each trainer separately, end before the
evaluation, and let TRL upload prompts and completions.
"""

import atexit
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from alignment.report.tables import Table
from alignment.run.distributed import is_main_process
from alignment.run.resources import RunResources
from alignment.run.usage import USAGE_KEY
from alignment.storage.output_directory import PERSONAL_OPTIONS, TENSORBOARD_DIRECTORY
from alignment.tracking.trackers import TRACKER_CLASSES, TrackedRun, Tracker
from reward.errors import InputError
from reward.hashing import compute_hash

logger = logging.getLogger(__name__)

# The name of a data file can identify a user.
UNTRACKED_OPTIONS = (*PERSONAL_OPTIONS, "data", "prompts", "eval_prompts", "overrides")
# The entries of `results.json` that become metrics, with the prefix of the metrics' keys.
METRIC_PREFIXES = {"auto": "reward", "policies": "held_out", USAGE_KEY: "usage"}
# Their keys come from the data or from a server.
UNTRACKED_RESULT_KEYS = ("failures", "gain_by_user")


class TrackingSession(TrainerCallback):
    """Forwards the metrics of a command's trainers, and its results, to the trackers of `--report_to`.

    Args:
        trackers: The open trackers.
        resources: The run's resources, which have the result of `--reward auto`.
    """

    def __init__(self, trackers: Sequence[Tracker], resources: RunResources) -> None:
        self._trackers = list(trackers)
        self._resources = resources
        self._finished_step_count = 0
        self._is_selection_logged = False

    def on_train_begin(self, *_: object, **__: object) -> None:
        """Log the reward's verdict, so that it is visible during the training."""
        self._log_selection()

    def on_log(self, args: object, state: TrainerState, control: object, **kwargs: Any) -> None:
        """Log the trainer's numbers. Steps continue across rounds."""
        metrics = dict(_iterate_numbers(kwargs["logs"], "train"))
        step = self._finished_step_count + state.global_step
        self._call_trackers(lambda tracker: tracker.log_metrics(metrics, step))

    def add_finished_steps(self, step_count: int) -> None:
        """Record that a trainer finished after `step_count` steps, in this launch or an earlier one."""
        self._finished_step_count += step_count

    def finish(self, results: Mapping[str, object], tables: Sequence[Table]) -> None:
        """Log the content of `results.json` and the command's tables, and end the run."""
        self._log_selection()
        self._log_results({key: value for key, value in results.items() if key != "auto"}, tables, "results")
        self.close(is_failed=False)

    def close(self, is_failed: bool = True) -> None:
        """End the run. Later calls do nothing."""
        self._call_trackers(lambda tracker: tracker.close(is_failed))
        self._trackers = []
        atexit.unregister(self.close)

    def _log_selection(self) -> None:
        selection = self._resources.results.get("auto")
        if self._is_selection_logged or not isinstance(selection, Mapping):
            return
        self._is_selection_logged = True
        self._call_trackers(lambda tracker: tracker.log_text("reward/verdict", selection["verdict"]))
        self._call_trackers(lambda tracker: tracker.log_text("reward/selected", selection["selected"]))
        self._log_results({"auto": selection}, self._resources.tables, "reward")

    def _log_results(self, results: Mapping[str, object], tables: Sequence[Table], table_prefix: str) -> None:
        metrics: dict[str, float] = {}
        for key, prefix in METRIC_PREFIXES.items():
            metrics.update(_iterate_numbers(results.get(key), prefix))

        def log_all(tracker: Tracker) -> None:
            tracker.log_metrics(metrics, self._finished_step_count)
            for index, table in enumerate(tables, start=1):
                tracker.log_table(f"{table_prefix}/table_{index}", table)

        self._call_trackers(log_all)

    def _call_trackers(self, function: Callable[[Tracker], None]) -> None:
        """A tracker's failure must not discard a training, whose results are also in its directory."""
        for tracker in self._trackers:
            try:
                function(tracker)
            except Exception as error:
                logger.warning("%s failed, and misses some values: %s", type(tracker).__name__, error)


_current_session: ContextVar[TrackingSession | None] = ContextVar("tracking_session", default=None)


def start_tracking(
    args: TrainingArguments | None, config: Mapping[str, object], directory: Path, resources: RunResources
) -> TrackingSession:
    """Start a command's run in the trackers of `args.report_to`, on the main process.

    Args:
        args: The trainer's options. None for a command without a trainer, which is not tracked.
        config: The resolved option values.
        directory: The run's output directory.
        resources: The run's resources.

    Returns:
        The session, which `get_tracking_session` returns too. It is marked as failed if the process exits
        before `finish`.

    Raises:
        InputError: If a tracker cannot start, or an option would send personal text.
    """
    if earlier_session := _current_session.get():
        earlier_session.close()
    trackers = []
    if args is not None:
        _validate_completion_logging(args)
        run = TrackedRun(
            name=args.run_name or directory.resolve().name,
            config={name: value for name, value in config.items() if name not in UNTRACKED_OPTIONS},
            event_directory=directory / TENSORBOARD_DIRECTORY / compute_hash(repr(config))[:8],
        )
        names = [name for name in args.report_to if name in TRACKER_CLASSES and is_main_process()]
        trackers = [_start_tracker(name, run) for name in dict.fromkeys(names)]
    session = TrackingSession(trackers, resources)
    if trackers:
        atexit.register(session.close)
    _current_session.set(session)
    return session


def get_tracking_session() -> TrackingSession:
    """Return the session of the current command. Outside a command, it has no trackers."""
    return _current_session.get() or TrackingSession([], RunResources())


def list_other_integrations(args: TrainingArguments) -> list[str]:
    """Return the names in `args.report_to` that are left to transformers' own callbacks."""
    return [name for name in args.report_to if name not in TRACKER_CLASSES]


def _validate_completion_logging(args: TrainingArguments) -> None:
    if not getattr(args, "log_completions", False):
        return
    destinations = [f"--report_to {name}" for name in list_other_integrations(args)]
    if getattr(args, "log_completions_hub_repo", None):
        destinations.append("--log_completions_hub_repo")
    if destinations:
        raise InputError(
            f"--log_completions with {destinations[0]} would upload users' prompts and profiles. Remove one "
            f"of them, or report to {', '.join(TRACKER_CLASSES)}, which never receive completions."
        )


def _start_tracker(name: str, run: TrackedRun) -> Tracker:
    try:
        return TRACKER_CLASSES[name](run)
    except Exception as error:  # Each library has its own error types for a login or a connection.
        raise InputError(f"--report_to {name} cannot start a run: {error}") from None


def _iterate_numbers(value: object, key: str) -> Iterator[tuple[str, float]]:
    """Yield the numbers in nested mappings, with their paths as keys."""
    if isinstance(value, int | float):
        yield key, float(value)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            if name not in UNTRACKED_RESULT_KEYS:
                yield from _iterate_numbers(item, f"{key}/{re.sub(r'\s', '_', name)}")
