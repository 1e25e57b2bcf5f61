"""Removal of one user's rows, and of the rows that derive from their data, from a run's tables."""

import json
from collections import Counter
from collections.abc import Callable
from itertools import chain
from pathlib import Path

from alignment.evaluation.results import SWAPPED_PROFILE
from alignment.storage.output_directory import (
    JSONL_FILES,
    PAIRS_FILE,
    POPULATION_FILE,
    PROFILES_FILE,
    RESULTS_FILE,
    REWARD_DIRECTORY,
    ROW_COUNTS_KEY,
    RUN_FILE,
    TABLE_DIRECTORIES,
)
from alignment.storage.provenance import SOURCE_USERS_KEY
from alignment.storage.run_files import read_results
from alignment.storage.stored_rows import JsonRow, StoredRow, infer_unrecorded_sources
from alignment.storage.text_search import UserTextSearch, remove_shared_sentences, split_sentences
from reward.checklist.prompts import format_profile_message
from reward.saving.layout import list_tables, lower_row_count
from reward.storage.atomic_io import salvage_jsonl, write_json, write_jsonl


class TableFilter:
    """Reads a run's tables, and rewrites them without one user.

    Args:
        directory: The output directory of a run, or a saved reward.
        user_id: The user to remove.
        writer_can_quote: As in `infer_unrecorded_sources`.

    Attributes:
        paths: The files of the tables.
        search: Detects the user's ID, and the sentences that no other user wrote.
        removed_counts: The number of removed rows, by table.
        damaged_counts: The number of lines that are not a row, by file. They are removed too.
    """

    def __init__(self, directory: Path, user_id: str, writer_can_quote: bool) -> None:
        self._directory = directory
        self._user_id = user_id
        is_run = (directory / RUN_FILE).exists()
        self._results = read_results(directory) if is_run else None
        self._reward_directory = directory / REWARD_DIRECTORY if is_run else directory
        self._reward_paths = list_tables(self._reward_directory)
        self.paths = [*(_list_table_paths(directory) if is_run else ()), *self._reward_paths]
        self.removed_counts = Counter[str]()
        self.damaged_counts: dict[Path, int] = {}
        self._rows_by_path = {path: self._read_rows(path) for path in self.paths}
        self._unrepaired_paths = set(self.damaged_counts)

        rows_by_table: dict[str, list[StoredRow]] = {}
        for row in self._list_rows():
            rows_by_table.setdefault(row.table, []).append(row)
        infer_unrecorded_sources(rows_by_table, writer_can_quote)

        self._source_ids: set[str | None] = {user_id}
        if self._may_be_in_population(rows_by_table.get(POPULATION_FILE, [])):
            self._source_ids.add(None)
        self.search = self._build_search()

    def contains_user(self) -> bool:
        """Return whether a row names the user, or a damaged line may."""
        for row in self._list_rows():
            if self._user_id in row.source_users or row.values.get("swapped_with") == self._user_id:
                return True
        return bool(self.damaged_counts)

    def remove_derived_rows(self) -> None:
        """Remove what other users' rows derive from the user's data, and every row that quotes it."""
        self._rewrite_tables(self._filter_derived_row)

    def remove_own_rows(self) -> None:
        """Remove the rows that are stored under the user's ID."""
        self._rewrite_tables(lambda row: None if row.user_id == self._user_id else row.values)

    def _get_table_name(self, path: Path) -> str:
        return REWARD_DIRECTORY if path in self._reward_paths else path.relative_to(self._directory).parts[0]

    def _read_rows(self, path: Path) -> list[StoredRow]:
        table = self._get_table_name(path)
        rows, damaged_count = salvage_jsonl(path)
        if damaged_count:
            self.damaged_counts[path] = damaged_count
        return [StoredRow(table, values) for values in rows]

    def _list_rows(self) -> list[StoredRow]:
        return list(chain.from_iterable(self._rows_by_path.values()))

    def _may_be_in_population(self, population_rows: list[StoredRow]) -> bool:
        # In an unfinished run, the tables may come from different population samples.
        is_sample_known = self._results is not None and population_rows and not self.damaged_counts
        return not is_sample_known or any(row.user_id == self._user_id for row in population_rows)

    def _derives_from_user(self, row: StoredRow) -> bool:
        return row.has_unknown_source or not row.source_users.isdisjoint(self._source_ids)

    def _build_search(self) -> UserTextSearch:
        input_texts: set[str] = set()
        profiles: set[str] = set()
        other_texts = {str(self._directory.resolve())}
        other_profile_texts: set[str] = set()
        for row in self._list_rows():
            if row.user_id == self._user_id:
                input_texts.update(row.list_input_texts())
                profiles.add(row.values.get("profile") or "")
                continue
            other_texts.add(row.user_id or "")
            if self._derives_from_user(row):
                continue
            other_profile_texts.update(row.list_profile_texts())
            if row.source_users <= {row.user_id}:  # The row has only its own user's data.
                other_texts.update(row.list_input_texts())
                if row.has_recorded_sources and row.user_id is not None:
                    other_texts.update(row.list_profile_texts())

        # Users with similar votes have equal sentences in their profiles.
        sentences = remove_shared_sentences(split_sentences(profiles), other_profile_texts)
        sentences = remove_shared_sentences(sentences | split_sentences(input_texts), other_texts)
        return UserTextSearch(self._user_id, sentences, other_texts)

    def _filter_derived_row(self, row: StoredRow) -> JsonRow | None:
        if row.user_id == self._user_id:
            return row.values
        values = _remove_contrast_completions(row.values, self._user_id)
        if not self._derives_from_user(row) and not self.search.matches_text(json.dumps(values)):
            return values
        if row.table == PROFILES_FILE and row.user_id is None:  # Readers require the population's row.
            return {**values, "profile": "", "system": format_profile_message(""), SOURCE_USERS_KEY: []}
        return None

    def _rewrite_tables(self, filter_row: Callable[[StoredRow], JsonRow | None]) -> None:
        for path, rows in self._rows_by_path.items():
            remaining_rows = []
            for row in rows:
                values = filter_row(row)
                if values is not None:
                    remaining_rows.append(StoredRow(row.table, values))
            remaining_values = [row.values for row in remaining_rows]
            if remaining_values == [row.values for row in rows] and path not in self._unrepaired_paths:
                continue
            table = self._get_table_name(path)
            self._record_removal(table, len(rows) - len(remaining_rows))
            if path in self._reward_paths:
                lower_row_count(self._reward_directory, path, len(remaining_rows))
            if remaining_values or table not in TABLE_DIRECTORIES:
                write_jsonl(path, remaining_values)
            else:  # The file's name may be a hash of the user's ID.
                path.unlink()
                self.paths.remove(path)
            self._rows_by_path[path] = remaining_rows
            self._unrepaired_paths.discard(path)

    def _record_removal(self, table: str, row_count: int) -> None:
        """Lower the table's row count in `results.json` first, so that it never appears truncated."""
        self.removed_counts[table] += row_count
        if self._results is None or table not in self._results.get(ROW_COUNTS_KEY, {}):
            return
        row_counts = self._results[ROW_COUNTS_KEY]
        row_counts[table] = max(0, row_counts[table] - row_count)
        write_json(self._directory / RESULTS_FILE, self._results)


def _list_table_paths(directory: Path) -> list[Path]:
    # The unrecorded sources of pairs are inferred from the other tables, so pairs are rewritten first.
    names = sorted(JSONL_FILES, key=lambda name: name != PAIRS_FILE)
    paths = [directory / name for name in names if (directory / name).exists()]
    for name in TABLE_DIRECTORIES:
        paths += sorted((directory / name).glob("*.jsonl"))
    return paths


def _remove_contrast_completions(values: JsonRow, user_id: str) -> JsonRow:
    """Return a row without the completions that may have been sampled with the profile of `user_id`."""
    values = dict(values)
    if values.get("negatives"):  # A generator's example does not record whose profiles they used.
        values["negatives"] = []
    if values.get("swapped_with") == user_id:
        values["swapped_with"] = None
        answers = {}
        for policy_name, completions_by_condition in values["answers"].items():
            answers[policy_name] = dict(completions_by_condition)
            answers[policy_name].pop(SWAPPED_PROFILE, None)
        values["answers"] = answers
    return values
