"""TRL's calling convention for reward functions, and the base class that implements it."""

import logging
import threading
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reward.chat import extract_final_answer
from reward.counters import CounterId, Counters
from reward.data.sources import Source
from reward.errors import InputError, JudgmentError, format_validation_error
from reward.explanation import Explanation
from reward.saving.saver import save_pretrained_reward
from reward.trainer_logging import compute_trainer_metrics, install_redaction_filter

if TYPE_CHECKING:
    from reward.checklist.reward import ChecklistReward

RewardFunction = Callable[..., Any]  # (prompts, completions, **columns) -> a float or None per completion
Row = Mapping[str, Any]

FAILURE_WINDOW_SIZE = 256  # `max_failure_rate` applies to this many recent rows.
MIN_FAILURE_WINDOW_SIZE = 32  # It is not enforced on fewer rows than this.

logger = logging.getLogger(__name__)


class RowError(InputError):
    """One row of a batch is invalid.

    Attributes:
        index: The row's index in the batch. The message has its 1-based number.
        cause: What is invalid.
    """

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index = index
        self.cause = cause

    def __str__(self) -> str:
        return f"Row {self.index + 1}: {self.cause}."


class RewardCounter(CounterId):
    """The counters of a reward. Their labels are the keys of `TrlReward.counts`."""

    ROWS = "rows"
    FAILED = "failed: {}"
    TRUNCATED = "cut: {}"
    BASIS = "{}"


class TrlReward(ABC):
    """Base class of reward functions, with explanations, counters, trainer metrics and a failure limit.

    It is a plain callable, because TRL treats an `nn.Module` as a sequence classifier and passes it no
    dataset columns. A subclass implements `_judge`, `prepare`, `release`, `add_votes` and `fingerprint`.

    Args:
        name: The reward's name in the trainer's logs.
        max_failure_rate: The fraction of recent judgments that may fail before a call raises `JudgmentError`.

    Attributes:
        concurrent: Whether several threads may run `_judge` at once. An in-process model does not allow it.
        counters: The totals of `counts`, addressed by `RewardCounter`.
        source_directory: The absolute path of the run, saved reward or fusion it was loaded from, or None.
    """

    concurrent = False
    source_directory: Path | None = None

    def __init__(self, name: str, max_failure_rate: float) -> None:
        self.__name__ = name
        self.max_failure_rate = max_failure_rate
        self.counters = Counters()
        self._failure_window: deque[bool] = deque(maxlen=FAILURE_WINDOW_SIZE)
        self._lock = threading.RLock()

    @abstractmethod
    def prepare(self, rows: Iterable[Row]) -> object:
        """Validate a dataset before training, and precompute what depends only on the user and the prompt.

        Args:
            rows: The dataset's rows, each with `prompt` and the columns that the reward reads.
        """

    @abstractmethod
    def release(self) -> None:
        """Free the models' weights until they are next needed."""

    @abstractmethod
    def _judge(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        include_details: bool,
        columns: dict[str, Any],
    ) -> list[Explanation]:
        """Score a non-empty batch. This is a public hook, and it is always called with positional arguments.

        Args:
            prompts: One prompt per completion, as a string or a list of messages.
            completions: The completions, as strings or lists of messages.
            include_details: If false, details that are expensive to compute may be omitted.
            columns: The other keyword arguments of the call, such as dataset columns.

        Returns:
            One explanation per completion, with at least `reward`, `failure` and `cuts`.
        """

    @abstractmethod
    def add_votes(self, votes: Source) -> None:
        """Add new feedback of any kind to its users' histories.

        Args:
            votes: Any source that `load_feedback` accepts.
        """

    @property
    @abstractmethod
    def fingerprint(self) -> str | None:
        """A hash that changes whenever the rewards may change, or None if that cannot be determined."""

    @property
    def counts(self) -> Counter[str]:
        """Mutable running totals of rows, failures by cause, truncations by field, and rows by basis."""
        return self.counters.by_label

    @counts.setter
    def counts(self, counts: Counter[str]) -> None:
        self.counters.by_label = counts

    @property
    def checklist_reward(self) -> ChecklistReward | None:
        """The `ChecklistReward` that this reward is or contains, if any."""
        return None

    def __call__(
        self, /, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any
    ) -> list[float | None]:
        """Compute rewards, with the arguments and errors of `explain`.

        Returns:
            One reward per completion, or None where the judgment failed.
        """
        explanations = self.compute_explanations(prompts, completions, include_details=False, columns=columns)
        return [explanation["reward"] for explanation in explanations]

    def explain(
        self, /, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any
    ) -> list[Explanation]:
        """Compute rewards, with the details of how each was computed.

        Args:
            prompts: One prompt per completion, as a string or a list of messages.
            completions: The completions, as strings or lists of messages.
            **columns: Dataset columns with one value per completion, and TRL's other keyword arguments.

        Returns:
            One JSON-serializable explanation per completion.

        Raises:
            InputError: If a row is invalid, or the arguments differ in length.
            JudgmentError: If the recent failure rate exceeds `max_failure_rate`.
        """
        return self.compute_explanations(prompts, completions, include_details=True, columns=columns)

    def save_pretrained(self, directory: str | Path) -> None:
        """Save this reward, so that `load_reward` returns one that gives the same scores.

        The users' feedback and overrides are saved too. If there are any, a warning is logged and the
        directory gets a `PERSONAL_DATA.md`. Models are saved by name, and tokens and keys never are. The
        users who were deleted from `directory` or `source_directory` are left out.

        Args:
            directory: A new or empty directory, a saved reward to replace, or the fusion that was loaded.

        Raises:
            InputError: If `directory` is anything else, or is inside a run or a model, or this reward's class
                is a custom one.
        """
        save_pretrained_reward(self, Path(directory))

    def compute_explanations(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        include_details: bool,
        columns: dict[str, Any],
    ) -> list[Explanation]:
        """Run `_judge`, then update the counters, enforce the failure limit and log the trainer's metrics.

        It has the arguments and return value of `_judge`, and raises the errors of `explain`.
        """
        _check_column_lengths({"prompts": prompts, "completions": completions})
        explanations: list[Explanation] = []
        if len(prompts) > 0:
            with nullcontext() if self.concurrent else self._lock:
                explanations = self._judge(prompts, completions, include_details, columns)
        with self._lock:
            self._record_outcomes(explanations)
        log_metric = columns.get("log_metric")
        if callable(log_metric):
            for metric, value in compute_trainer_metrics(explanations).items():
                log_metric(f"rewards/{self.__name__}/{metric}", value)
        return explanations

    def _record_outcomes(self, explanations: list[Explanation]) -> None:
        failures = Counter(explanation["failure"] for explanation in explanations if explanation["failure"])
        self.counters.add(RewardCounter.ROWS, len(explanations))
        for cause, count in failures.items():
            self.counters.add(RewardCounter.FAILED, count, detail=cause)
        for explanation in explanations:
            for field_name in explanation["cuts"]:
                self.counters.add(RewardCounter.TRUNCATED, detail=field_name)

        failure_flags = [bool(explanation["failure"]) for explanation in explanations]
        self._failure_window.extend(failure_flags)
        if not failures:
            return
        install_redaction_filter()
        logger.warning("%d of %d judgments failed: %s", failures.total(), len(explanations), dict(failures))
        [(most_common_cause, _)] = failures.most_common(1)
        # A batch that is larger than the window is checked in full.
        window = failure_flags if len(failure_flags) > FAILURE_WINDOW_SIZE else self._failure_window
        self._check_failure_rate(window, most_common_cause)

    def _check_failure_rate(self, failure_flags: Sequence[bool], most_common_cause: str) -> None:
        if len(failure_flags) < MIN_FAILURE_WINDOW_SIZE:
            return
        failure_rate = sum(failure_flags) / len(failure_flags)
        if failure_rate > self.max_failure_rate:
            raise JudgmentError(
                f"{failure_rate:.0%} of recent judgments failed, above "
                f"max_failure_rate={self.max_failure_rate}. Most common cause: {most_common_cause}."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lock = threading.RLock()


def build_rows(
    prompts: Sequence[Any],
    completions: Sequence[Any],
    columns: Mapping[str, Any],
    column_names: Sequence[str],
) -> list[Row]:
    """Transpose the arguments of a reward call into rows.

    Args:
        prompts: One prompt per completion.
        completions: The completions.
        columns: The keyword arguments of the call.
        column_names: The columns to include, unless they are absent or None.

    Returns:
        Rows with `prompt`, `answer` (the completion's final answer) and the included columns.

    Raises:
        InputError: If a column has the wrong length, or a completion is invalid.
    """
    selected_columns = {name: columns[name] for name in column_names if columns.get(name) is not None}
    _check_column_lengths({"prompts": prompts, **selected_columns})
    table = {"prompt": prompts, "answer": completions, **selected_columns}
    rows = (dict(zip(table, values, strict=True)) for values in zip(*table.values(), strict=True))
    return parse_rows(rows, lambda row: {**row, "answer": extract_final_answer(row["answer"])})


def parse_rows[T](rows: Iterable[Row], parse_row: Callable[[Row], T]) -> list[T]:
    """Apply a parser to each row.

    Args:
        rows: The rows.
        parse_row: Parses one row, and raises `ValueError` if it is invalid.

    Returns:
        One result per row.

    Raises:
        RowError: If a row is invalid.
    """
    parsed_rows = []
    for index, row in enumerate(rows):
        try:
            parsed_rows.append(parse_row(row))
        except ValueError as error:
            raise RowError(index, format_validation_error(error).rstrip(".")) from None
    return parsed_rows


def _check_column_lengths(table: Mapping[str, Any]) -> None:
    """Check that each column of `table` is as long as its first column, `prompts`."""
    for name, values in table.items():
        requirement = f"`{name}` must be a list with one entry for each prompt"
        if isinstance(values, str | Mapping) or not hasattr(values, "__len__"):
            raise InputError(f"{requirement}, got {type(values).__name__}.")
        if len(values) != len(table["prompts"]):
            raise InputError(f"{requirement}, got {len(values)} entries for {len(table['prompts'])} prompts.")
