"""Per-user edits to checklists, read from a file so that they persist across runs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from reward.checklist.checklist import Checklist, Criterion, deduplicate_criteria, normalize_criterion
from reward.data.documents import read_document
from reward.errors import InputError, format_validation_error
from reward.explanation import Label


class Override(BaseModel):
    """The edits to one user's checklists. Statements are matched with `normalize_criterion`.

    Attributes:
        pin: Criteria to put first in every checklist.
        remove: Statements of the criteria to remove.
        relabel: New labels, by statement.
        profile: A profile that replaces the one written from the user's votes.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    pin: list[Criterion] = []
    remove: list[str] = []
    relabel: dict[str, Label] = {}
    profile: str = ""

    def apply(self, checklist: Checklist) -> Checklist:
        """Apply `pin`, `remove` and `relabel`.

        Args:
            checklist: A checklist written for this user.

        Returns:
            The edited checklist.
        """
        removed_keys = {normalize_criterion(statement) for statement in self.remove}
        labels_by_key = {normalize_criterion(statement): label for statement, label in self.relabel.items()}

        criteria = []
        for criterion in self.pin:
            criteria.append(criterion.model_copy(update={"evidence": criterion.evidence or "Pinned."}))
        for criterion in checklist.criteria:
            if criterion.key not in removed_keys:
                label = labels_by_key.get(criterion.key, criterion.label)
                criteria.append(criterion.model_copy(update={"label": label}))
        return replace(checklist, criteria=deduplicate_criteria(criteria))

    @property
    def target_keys(self) -> set[str]:
        """The keys of the criteria that `remove` and `relabel` match."""
        return {normalize_criterion(statement) for statement in [*self.remove, *self.relabel]}

    def to_dict(self) -> dict[str, object]:
        """Return the hashed form, whose keys are fixed."""
        return {"pin": self.pin, "remove": self.remove, "relabel": self.relabel, "profile": self.profile}

    def to_row(self, user_id: str) -> dict[str, Any]:
        """Return the row of a saved reward's table of overrides."""
        pinned_criteria = [criterion.to_dict() for criterion in self.pin]
        return {"user_id": user_id, "override": {**self.to_dict(), "pin": pinned_criteria}}


def load_overrides(source: str | Path | Mapping[str, Any] | None) -> dict[str, Override]:
    """Read and validate overrides.

    Args:
        source: A mapping from user IDs to the fields of `Override`, a YAML or JSON file of one, or None.

    Returns:
        The overrides by user ID. Empty if `source` is None.

    Raises:
        InputError: If the file is missing, or an override is invalid.
    """
    if isinstance(source, str | Path):
        return read_document(source, dict[str, Override])
    try:
        return TypeAdapter(dict[str, Override]).validate_python(source or {})
    except ValidationError as error:
        raise InputError(f"`overrides`: {format_validation_error(error)}.") from None
