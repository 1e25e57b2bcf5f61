"""Partitioning of one history, so that no window has feedback on the prompt that it is used for."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from reward.chat import Chat, get_prompt_key
from reward.data.chronology import get_sort_time
from reward.data.conversations import list_conversation_keys, select_earlier_turns
from reward.data.records import Feedback
from reward.data.window import PreferenceWindow
from reward.hashing import compute_hash


class _Selection(NamedTuple):
    """The prompts of a window, as ranges of the prompts in order of completion.

    Attributes:
        prefix_length: The prompts before this index are included.
        tie_end: The prompts from `prefix_length` to this index are included, except `excluded_fold`.
        excluded_fold: A fold of the prompts that share a timestamp, or None.
        excluded_keys: Other prompts that are excluded.
    """

    prefix_length: int
    tie_end: int
    excluded_fold: int | None = None
    excluded_keys: frozenset[str] = frozenset()


class HistoryFolds:
    """One history, partitioned so that a few windows, and therefore a few profiles, serve all its prompts.

    A prompt that is not in the history gets all feedback. Any other prompt gets the feedback on the first
    1, 2, 4, 8... prompts that were completed before it. If more prompts share its timestamp than precede
    it, it gets all that precede it, and those with the same timestamp that are outside its fold. A history
    with no timestamps is one such tie. A stated profile is in every window. A user's window also has the
    earlier turns of the prompt's own conversation (see `select_earlier_turns`).

    Args:
        records: The history.
        max_length: The maximum number of records of each kind in a window.
        fold_count: The number of folds of the prompts that share a timestamp.
        is_population: If True, all prompts count as simultaneous, and no earlier turns are added.
    """

    def __init__(
        self, records: Sequence[Feedback], max_length: int, fold_count: int, is_population: bool = False
    ) -> None:
        self.records = records
        self.max_length = max_length
        self._prompt_keys = list_conversation_keys(records)
        self._windows: dict[tuple[_Selection, tuple[int, ...]], PreferenceWindow] = {}
        self._records_by_key: dict[str, list[Feedback]] = {}
        # A greeting can open several conversations. Any other prompt key is that of one.
        self._keys_by_prompt_key: dict[str, set[str]] = {}

        timed_keys = []
        for record, key in zip(records, self._prompt_keys, strict=True):
            if key is not None:
                timed_keys.append((0.0 if is_population else get_sort_time(record), key))
                self._keys_by_prompt_key.setdefault(get_prompt_key(record.prompt), set()).add(key)
                if not is_population:
                    self._records_by_key.setdefault(key, []).append(record)
        self._first_times: dict[str, float] = {}
        self._last_times: dict[str, float] = {}
        for time, key in sorted(timed_keys):
            self._first_times.setdefault(key, time)
            self._last_times[key] = time
        self._ordered_keys = sorted(self._last_times, key=self._last_times.__getitem__)
        self._fold_count = fold_count
        self._folds_by_tie_start: dict[int, dict[str, int]] = {}

    def get_window(self, prompt: Chat | None) -> PreferenceWindow:
        """Return the feedback that may be used for `prompt`. None stands for an unseen prompt."""
        selection = _Selection(len(self._ordered_keys), len(self._ordered_keys))
        earlier_records: list[Feedback] = []
        prompt_key = get_prompt_key(prompt or [])
        if prompt is not None and prompt_key in self._keys_by_prompt_key:
            keys = self._keys_by_prompt_key[prompt_key]
            selection = self._select_prompts(min(sorted(keys), key=self._first_times.__getitem__))
            if len(keys) > 1:
                selection = selection._replace(excluded_keys=frozenset(keys))
            for key in sorted(keys):
                earlier_records += select_earlier_turns(self._records_by_key.get(key, ()), prompt)

        cache_key = (selection, tuple(map(id, earlier_records)))
        if cache_key not in self._windows:
            records = [*self._list_selected_records(selection), *earlier_records]
            self._windows[cache_key] = PreferenceWindow.from_latest(records, self.max_length)
        return self._windows[cache_key]

    def _select_prompts(self, key: str) -> _Selection:
        first_time = self._first_times[key]
        tie_start = bisect_left(self._ordered_keys, first_time, key=self._last_times.__getitem__)
        tie_end = bisect_right(self._ordered_keys, first_time, key=self._last_times.__getitem__)
        if tie_end - tie_start > tie_start:
            return _Selection(tie_start, tie_end, self._assign_folds(tie_start, tie_end).get(key))
        prefix_length = _round_down_to_power_of_two(tie_start)
        return _Selection(prefix_length, prefix_length)

    def _assign_folds(self, tie_start: int, tie_end: int) -> dict[str, int]:
        """Return the fold of each prompt in a tie, assigned round-robin in hash order."""
        if tie_start not in self._folds_by_tie_start:
            keys = sorted(self._ordered_keys[tie_start:tie_end], key=compute_hash)
            self._folds_by_tie_start[tie_start] = {
                key: rank % self._fold_count for rank, key in enumerate(keys)
            }
        return self._folds_by_tie_start[tie_start]

    def _list_selected_records(self, selection: _Selection) -> list[Feedback]:
        allowed_keys = set(self._ordered_keys[: selection.prefix_length])
        if selection.tie_end > selection.prefix_length:
            folds = self._assign_folds(selection.prefix_length, selection.tie_end)
            allowed_keys.update(key for key, fold in folds.items() if fold != selection.excluded_fold)
        allowed_keys -= selection.excluded_keys
        allowed_records = []
        for record, key in zip(self.records, self._prompt_keys, strict=True):
            if key is None or key in allowed_keys:
                allowed_records.append(record)
        return allowed_records


def _round_down_to_power_of_two(count: int) -> int:
    return 0 if count == 0 else 1 << (count.bit_length() - 1)
