"""Maps dataset rows to checklists. Each (user context, query) has one checklist, written once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from cachetools import LRUCache

from reward.chat import format_transcript
from reward.checklist.checklist import Checklist, Criterion, Profile, parse_criteria
from reward.checklist.overrides import Override
from reward.checklist.prompts import remove_profile
from reward.checklist.writers import ChecklistRequest, UserContext, Writer
from reward.checklist.writers.protocol import create_user_context
from reward.contract import Row, parse_rows
from reward.data import fields
from reward.data.history import EMPTY_WINDOW, PreferenceHistory
from reward.hashing import compute_hash
from reward.storage.cache import ResultCache

Basis = Literal["checklist", "profile", "history", "population"]

MIN_CACHED_CHECKLISTS = 2048  # the cache also grows to hold the largest dataset that is prepared at once
# For a user about whom the feedback shows nothing.
GENERAL_CRITERIA = tuple(
    Criterion(criterion=statement, evidence="General: the feedback shows no preference.")
    for statement in ("The response is a good, helpful answer.", "The response is informative.")
)


@dataclass(frozen=True)
class ResolvedRow:
    """A validated row.

    Attributes:
        user_id: The row's user, if it names one.
        request: The user context and query.
        basis: The source of the row's checklist.
        provided_checklist: The row's `checklist` column, if `basis` is "checklist".
    """

    user_id: str | None
    request: ChecklistRequest
    basis: Basis
    provided_checklist: Checklist | None = None


class ChecklistResolver:
    """Validates rows, writes their checklists, and applies overrides.

    Args:
        writer: Writes the checklists that rows do not provide.
        history: The votes in which `user_id` is looked up.
        cache: The cache passed to `writer`.
        overrides: The overrides by user ID.

    Attributes:
        unused_overrides: The (user ID, criterion key) of each `remove` and `relabel` override that has
            matched no criterion yet. Those that remain at the end of a run are probably misspelled.
    """

    def __init__(
        self, writer: Writer, history: PreferenceHistory, cache: ResultCache, overrides: dict[str, Override]
    ) -> None:
        self.writer = writer
        self.history = history
        self.cache = cache
        self.overrides = overrides
        self.unused_overrides: set[tuple[str, str]] = set()
        for user_id, override in overrides.items():
            self.unused_overrides.update((user_id, key) for key in override.target_keys)
        self._recent_checklists: LRUCache[str, Checklist] = LRUCache(MIN_CACHED_CHECKLISTS)

    def resolve_rows(self, rows: Sequence[Row], *, is_full_dataset: bool = False) -> list[ResolvedRow]:
        """Validate rows and determine the user context of each.

        Args:
            rows: Rows with `prompt` and, optionally, `checklist`, `profile`, `history` and `user_id`.
            is_full_dataset: Whether `rows` is the whole dataset rather than one batch.

        Returns:
            One result per row.

        Raises:
            InputError: If a row is invalid, or the `user_id` column matches no user in the history.
        """
        resolved_rows = parse_rows(rows, self._resolve_scorable_row)
        ids_without_votes = [row.user_id for row in resolved_rows if row.basis == "population"]
        has_match = any(
            row.user_id in self.history.by_user or row.basis == "history" for row in resolved_rows
        )
        self.history.validate_user_ids(ids_without_votes, has_match, is_full_dataset)
        return resolved_rows

    def get_bases(self, rows: Sequence[Row]) -> list[Basis]:
        """Return the source of each row's checklist. A row with no data of its own has "population"."""
        return [row.basis for row in parse_rows(rows, self._resolve_row)]

    def resolve_checklists(self, rows: Sequence[ResolvedRow], *, batched: bool) -> list[Checklist | None]:
        """Return each row's checklist, writing those that do not exist yet.

        Args:
            rows: The result of `resolve_rows`.
            batched: Whether to write new checklists in one batch. Batch composition can change a writer's
                output, so ranks that see different rows must write them one at a time to agree.

        Returns:
            One checklist per row, with overrides applied. None if the writer failed.
        """
        if batched and len(rows) > self._recent_checklists.maxsize:
            self._recent_checklists = LRUCache(len(rows))
        keys = [compute_hash(row.request.person.key, row.request.query) for row in rows]
        checklists_by_key: dict[str, Checklist | None] = {}
        missing_requests = {}
        for key, row in zip(keys, rows, strict=True):
            if row.provided_checklist is None:
                checklists_by_key[key] = self._recent_checklists.get(key)
                if checklists_by_key[key] is None:
                    missing_requests[key] = row.request

        if batched and missing_requests:
            checklists_by_key |= self._write_checklists(missing_requests)
        else:
            for key, request in missing_requests.items():
                checklists_by_key |= self._write_checklists({key: request})

        return [
            row.provided_checklist or self._finish_checklist(row.user_id, checklists_by_key[key])
            for key, row in zip(keys, rows, strict=True)
        ]

    def write_user_profiles(self, user_ids: Sequence[str | None]) -> list[Profile | None]:
        """Write each user's profile from all of their votes, as it is used for unseen prompts.

        Args:
            user_ids: The users. None stands for the population.

        Returns:
            One profile per user, or None where the writer failed. An override's `profile` takes precedence.
        """
        population = self.history.get_population_history()
        user_contexts = []
        for user_id in user_ids:
            override_profile = self.get_override_profile(user_id)
            votes = EMPTY_WINDOW if override_profile else self.history.get_user_history(user_id)
            user_contexts.append(create_user_context(votes, population, override_profile))
        return self.writer.profiles(user_contexts, self.cache)

    def _write_checklists(self, requests_by_key: dict[str, ChecklistRequest]) -> dict[str, Checklist]:
        written = {}
        checklists = self.writer.write(list(requests_by_key.values()), self.cache)
        for (key, request), checklist in zip(requests_by_key.items(), checklists, strict=True):
            if checklist is None:
                continue
            truncated_fields = list(checklist.cuts)
            if request.person.votes.cut:
                truncated_fields.append("history")
            written[key] = replace(checklist, cuts=tuple(dict.fromkeys(truncated_fields)))
        self._recent_checklists.update(written)
        return written

    def get_override_profile(self, user_id: str | None) -> str:
        """Return the `profile` of a user's override, which is empty if there is none."""
        if not user_id or user_id not in self.overrides:
            return ""
        return self.overrides[user_id].profile

    def _has_feedback(self) -> bool:
        return bool(self.history.by_user or self.history.get_population_history())

    def _finish_checklist(self, user_id: str | None, checklist: Checklist | None) -> Checklist | None:
        """Apply the user's overrides, and fall back to general criteria if none is left."""
        if checklist is None:
            return None
        if not checklist.criteria:
            checklist = replace(checklist, criteria=GENERAL_CRITERIA)
        if user_id is None or user_id not in self.overrides:
            return checklist
        self.unused_overrides -= {(user_id, criterion.key) for criterion in checklist.criteria}
        edited = self.overrides[user_id].apply(checklist)
        return edited if edited.criteria else replace(edited, criteria=GENERAL_CRITERIA)

    def _resolve_scorable_row(self, row: Row) -> ResolvedRow:
        resolved_row = self._resolve_row(row)
        if resolved_row.basis == "population" and row.get("history") is None and not self._has_feedback():
            raise ValueError(
                "no preference data for this user. Give the row a `checklist`, a `profile` or a `history` "
                "of votes on other prompts, or give the reward a `history` that contains its `user_id`"
            )
        return resolved_row

    def _resolve_row(self, row: Row) -> ResolvedRow:
        prompt = remove_profile(fields.parse_row_prompt(row))
        query = format_transcript(prompt)
        user_id = fields.parse_user_id(row.get("user_id"))
        override_profile = self.get_override_profile(user_id)
        profile = _parse_profile(row.get("profile")) or override_profile

        criteria = () if row.get("checklist") is None else parse_criteria(row["checklist"])
        if criteria:
            request = ChecklistRequest(UserContext(profile=profile), query)
            return ResolvedRow(user_id, request, "checklist", Checklist(criteria, profile))

        votes = self.history.get_row_history(row.get("history"), user_id, prompt)
        if override_profile:
            votes = EMPTY_WINDOW
        user = create_user_context(votes, self.history.get_population_history(prompt), profile)
        basis: Basis = "profile" if user.profile else "history" if votes else "population"
        return ResolvedRow(user_id, ChecklistRequest(user, query), basis)


def _parse_profile(value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise ValueError(f"`profile` must be a string or None, got {type(value).__name__}")
    return value.strip()
