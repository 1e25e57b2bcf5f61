"""Personalized reward functions for TRL's trainers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reward.checklist.reward import ChecklistReward
    from reward.fusion.reward import FusionReward
    from reward.mixed import MixedReward
    from reward.saving.loading import load_reward
    from reward.serving.remote import RemoteReward
    from reward.team_reward import TeamCriteriaReward

__all__ = [
    "ChecklistReward",
    "FusionReward",
    "MixedReward",
    "RemoteReward",
    "TeamCriteriaReward",
    "load_reward",
]

_MODULE_BY_EXPORT = {
    "ChecklistReward": "reward.checklist.reward",
    "FusionReward": "reward.fusion.reward",
    "MixedReward": "reward.mixed",
    "RemoteReward": "reward.serving.remote",
    "TeamCriteriaReward": "reward.team_reward",
    "load_reward": "reward.saving.loading",
}


def __getattr__(name: str) -> Any:
    # The exports are imported lazily, so that importing `reward.data` does not import torch.
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'reward' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_EXPORT[name]), name)
