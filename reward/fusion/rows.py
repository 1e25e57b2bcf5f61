"""The inputs and the explanation of one row of `FusionReward`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from reward.chat import Chat
from reward.contract import Row
from reward.data import fields
from reward.data.history import PreferenceWindow
from reward.explanation import Explanation
from reward.fusion.personal import NEUTRAL_CHECKLIST_REWARD
from reward.quality.content import QualityInput


@dataclass(frozen=True)
class FusionQuery:
    """A row's prompt, without any profile, and its user's preferences."""

    prompt: Chat
    user_id: str | None
    history: PreferenceWindow

    @property
    def basis(self) -> str:
        """The `basis` of the row's explanation."""
        return "history" if self.history else "general"


def build_quality_input(row: Row, query: FusionQuery, checklist: Explanation | None) -> QualityInput:
    """Return a row as the quality floor reads it, with the texts that it must not echo."""
    profiles = [str(row.get("profile") or ""), *(statement.text for statement in query.history.statements)]
    criteria = []
    if checklist is not None:
        profiles.append(checklist["profile"])
        criteria = [item["criterion"] for item in checklist["criteria"]]
    return QualityInput(fields.parse_row_prompt(row), row["answer"], "\n".join(profiles), tuple(criteria))


def get_rank(explanation: Explanation) -> float:
    """Return the reward, or -1 for a failure, so that a minimum preserves a failure."""
    return -1 if explanation["reward"] is None else explanation["reward"]


def center_checklist_rewards(checklists: Sequence[Explanation | None]) -> Tensor:
    """Return each row's checklist reward minus the neutral reward, or 0 for a row without a checklist."""
    centered_rewards = []
    for checklist in checklists:
        reward = NEUTRAL_CHECKLIST_REWARD if checklist is None else checklist["reward"] or 0
        centered_rewards.append(reward - NEUTRAL_CHECKLIST_REWARD)
    return torch.tensor(centered_rewards)


def build_explanation(
    query: FusionQuery, expert_truncations: Sequence[str], checklist: Explanation | None
) -> Explanation:
    """Return a row's basis and truncated fields, with the reward of an empty completion: 0."""
    truncated_fields = list(expert_truncations)
    if query.history.cut:
        truncated_fields.append("history")
    if checklist is not None:
        truncated_fields.extend(checklist["cuts"])
    unique_fields = list(dict.fromkeys(truncated_fields))
    return {"reward": 0.0, "failure": None, "basis": query.basis, "cuts": unique_fields}


def find_failure(coalition_rewards: np.ndarray, checklist: Explanation | None) -> str | None:
    """Return the cause of a row's failure, or None if its reward is valid."""
    if checklist is not None and checklist["failure"]:
        return checklist["failure"]
    if not np.isfinite(coalition_rewards).all():
        return "an expert overflowed"
    return None
