"""Comparison of an exported model with the trained policy, by token log-probabilities on the sample data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import torch
from transformers import PreTrainedModel

from alignment import sample
from reward.checklist.prompts import with_profile
from reward.data import load_preferences
from reward.models.protocol import Generation
from reward.models.template import ChatTemplate

PROBE_COUNT = 6
PROBE_PROFILE = "Likes: numbered lists. Dislikes: follow-up questions."
MAX_COMPLETION_TOKENS = 64
# The largest accepted error, as a fraction of the adapter's effect. A small update can be lost entirely
# to rounding while the error stays within the absolute tolerance.
MAX_RELATIVE_ERROR = 0.1
# float32 arithmetic alone can give this error, in nats.
ARITHMETIC_ERROR = 1e-4


@dataclass(frozen=True)
class ProbeSequence:
    """The token IDs of a prompt and of the completion to score."""

    prompt_ids: list[int]
    completion_ids: list[int]


class Verification(TypedDict):
    """Absolute differences between token log-probabilities, in nats.

    Attributes:
        tokens: The number of scored tokens.
        mean_error: The mean difference between the export and the trained policy.
        max_error: The largest such difference.
        adapter_effect: The mean difference between the adapter and its base model. None for full weights.
        tolerance: The largest accepted `mean_error`.
    """

    tokens: int
    mean_error: float
    max_error: float
    adapter_effect: float | None
    tolerance: float


def encode_probes(template: ChatTemplate) -> list[ProbeSequence]:
    """Tokenize chats of the packaged sample, in the prompt format of training. No run's data is read."""
    votes = load_preferences(sample.VOTES)
    probes = []
    for vote in votes[:: len(votes) // PROBE_COUNT]:
        [prompt_ids] = template.encode_prompts([with_profile(vote.prompt, PROBE_PROFILE)])
        completion_ids = template.encode_completion(Generation(vote.chosen, finished=True))
        probes.append(ProbeSequence(prompt_ids, completion_ids[:MAX_COMPLETION_TOKENS]))
    return probes


@torch.no_grad()
def compute_token_logprobs(model: PreTrainedModel, probes: Sequence[ProbeSequence]) -> torch.Tensor:
    """Return the log-probability of every completion token of `probes`, as one vector."""
    logprobs = []
    for probe in probes:
        input_ids = torch.tensor([probe.prompt_ids + probe.completion_ids])
        logits = model(input_ids=input_ids, use_cache=False).logits[0, len(probe.prompt_ids) - 1 : -1]
        completion_ids = torch.tensor(probe.completion_ids)
        logprobs.append(-torch.nn.functional.cross_entropy(logits, completion_ids, reduction="none"))
    return torch.cat(logprobs)


def compare_logprobs(
    exported: torch.Tensor, trained: torch.Tensor, base: torch.Tensor | None, tolerance: float
) -> Verification:
    """Measure the error of an export.

    Args:
        exported: The token log-probabilities of the exported model.
        trained: Those of the trained policy.
        base: Those of the adapter's base model. None for full weights.
        tolerance: The largest accepted mean error, in nats.

    Returns:
        The errors, and `tolerance` reduced to at most `MAX_RELATIVE_ERROR` of the adapter's effect.
    """
    errors = (exported - trained).abs()
    adapter_effect = None
    if base is not None:
        adapter_effect = (trained - base).abs().mean().item()
        tolerance = min(tolerance, max(MAX_RELATIVE_ERROR * adapter_effect, ARITHMETIC_ERROR))
    return Verification(
        tokens=len(errors),
        mean_error=errors.mean().item(),
        max_error=errors.max().item(),
        adapter_effect=adapter_effect,
        tolerance=tolerance,
    )


def is_within_tolerance(verification: Verification) -> bool:
    """Return whether the mean error is within the tolerance. NaN is not."""
    return verification["mean_error"] <= verification["tolerance"]
