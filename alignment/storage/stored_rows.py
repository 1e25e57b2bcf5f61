"""The rows of a run's tables, each with the users that it derives from."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from alignment.storage.output_directory import (
    CHECKLISTS_FILE,
    FEEDBACK_FILE,
    PAIRS_FILE,
    POPULATION_FILE,
    PROFILES_FILE,
    QUERIES_FILE,
    RESPONSES_FILE,
    REWARD_DIRECTORY,
    TRAINED_ON_FILE,
    VOTES_DIRECTORY,
)
from alignment.storage.provenance import SOURCE_USERS_KEY
from reward.checklist.prompts import remove_profile
from reward.hashing import compute_hash

type JsonRow = dict[str, Any]  # The keys depend on the table.

# In these tables, every value is a user's input. In the others, these keys are.
INPUT_TABLES = (
    FEEDBACK_FILE,
    QUERIES_FILE,
    TRAINED_ON_FILE,
    POPULATION_FILE,
    VOTES_DIRECTORY,
    REWARD_DIRECTORY,
)
INPUT_KEYS = ("prompt", "chosen", "rejected", "response", "references", "history")
PROFILE_KEYS = ("profile", "system", "checklist", "criteria")


@dataclass
class StoredRow:
    """A row of a table.

    Attributes:
        table: The name of the file or, for a file in a subdirectory, of that directory.
        values: The row's content.
        source_users: The users whose data it derives from. None stands for the population sample.
        has_unknown_source: Whether it may derive from any user.
    """

    table: str
    values: JsonRow = field(repr=False)
    source_users: set[str | None] = field(init=False, repr=False)
    has_unknown_source: bool = False

    def __post_init__(self) -> None:
        self.source_users = set(self.values.get(SOURCE_USERS_KEY) or ())
        if self.user_id is not None:
            self.source_users.add(self.user_id)

    @property
    def user_id(self) -> str | None:
        """The user that the row is stored under."""
        return self.values.get("user_id")

    @property
    def has_recorded_sources(self) -> bool:
        """Whether the row was stored with `source_users`."""
        return SOURCE_USERS_KEY in self.values

    @property
    def prompt_hash(self) -> str:
        """A hash of the whole prompt, without the profile."""
        return compute_hash(self._get_prompt())

    def list_input_texts(self) -> list[str]:
        """Return the texts that come from the input data, as opposed to a model's output."""
        if "override" in self.values:  # Its criteria may be the catalog's, which other users have too.
            return list(_list_strings(self.values["override"].get("profile")))
        if self.table in INPUT_TABLES:
            return list(_list_strings({**self.values, "user_id": None}))
        inputs = {key: self.values.get(key) for key in INPUT_KEYS}
        inputs["prompt"] = self._get_prompt()
        if self.table == RESPONSES_FILE:
            del inputs["response"]
        if self.table == PAIRS_FILE and self.values.get("source") != "votes":
            del inputs["chosen"], inputs["rejected"]
        return list(_list_strings(inputs))

    def list_profile_texts(self) -> list[str]:
        """Return the texts of the row's profile and checklist."""
        return list(_list_strings([self.values.get(key) for key in PROFILE_KEYS]))

    def _get_prompt(self) -> object:
        prompt = self.values.get("prompt")
        return remove_profile(prompt) if prompt and self.table == PAIRS_FILE else prompt


def infer_unrecorded_sources(rows_by_table: Mapping[str, list[StoredRow]], writer_can_quote: bool) -> None:
    """Add every user that a row without `source_users` may derive from, in place.

    Args:
        rows_by_table: All rows of an output directory.
        writer_can_quote: Whether a profile of the population can repeat the votes of its sample.
    """
    if writer_can_quote:
        _infer_population_profiles(rows_by_table)
    if TRAINED_ON_FILE in rows_by_table or PAIRS_FILE in rows_by_table:
        _infer_contrast_sources(rows_by_table)


def _infer_population_profiles(rows_by_table: Mapping[str, list[StoredRow]]) -> None:
    """Attribute a profile to the population if several users have it, or its user has no votes."""
    profile_rows = []
    user_ids_by_profile = defaultdict(set)
    for rows in rows_by_table.values():
        for row in rows:
            if row.values.get("profile") and not row.has_recorded_sources:
                profile_rows.append(row)
                user_ids_by_profile[row.values["profile"]].add(row.user_id)

    voter_ids = {row.user_id for row in rows_by_table.get(PROFILES_FILE, ())}
    for row in profile_rows:
        has_no_votes = row.user_id is None or (voter_ids and row.user_id not in voter_ids)
        if has_no_votes or len(user_ids_by_profile[row.values["profile"]]) > 1:
            row.source_users.add(None)


def _infer_contrast_sources(rows_by_table: Mapping[str, list[StoredRow]]) -> None:
    """Add a prompt's authors to its contrast users' rows, and all its users to its sampled pairs."""
    author_ids_by_prompt = defaultdict(set)
    for row in rows_by_table.get(TRAINED_ON_FILE, ()):
        author_ids_by_prompt[row.prompt_hash].update(row.source_users)

    checklist_rows_by_prompt = defaultdict(list)
    for row in rows_by_table.get(CHECKLISTS_FILE, ()):
        checklist_rows_by_prompt[row.prompt_hash].append(row)

    for row in [*rows_by_table.get(CHECKLISTS_FILE, ()), *rows_by_table.get(PAIRS_FILE, ())]:
        if row.has_recorded_sources:
            continue
        prompt_hash = row.prompt_hash
        author_ids = author_ids_by_prompt[prompt_hash]
        # A table that an earlier run left can have prompts that `trained_on.jsonl` no longer has.
        row.has_unknown_source = not author_ids
        if row.user_id not in author_ids:
            row.source_users |= author_ids
        if row.table == PAIRS_FILE:
            for checklist_row in checklist_rows_by_prompt[prompt_hash]:
                if row.values.get("source") == "samples" or checklist_row.user_id == row.user_id:
                    row.source_users |= checklist_row.source_users


def _list_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _list_strings(item)
