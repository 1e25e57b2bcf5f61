"""The rows that the trainers take, and the reasons why a pair yields no row."""

from enum import StrEnum
from typing import NotRequired, TypedDict

from reward.chat import Chat

# The label of a token that is excluded from the loss, as in `torch.nn.CrossEntropyLoss`.
IGNORE_INDEX = -100


class PairDropReason(StrEnum):
    """Why a pair is not trained on. A value is part of a counter's label in `results.json`."""

    DUPLICATES = "duplicates"
    FAILED_JUDGMENTS = "failed judgments"
    TIE = "tie"
    SMALL_MARGIN = "small margin"
    TOO_LONG = "over max_length"


class PreferencePair(TypedDict):
    """A row of `pairs.jsonl`, in TRL's conversational preference format.

    Attributes:
        user_id: The user for whom the completions were ranked.
        prompt: The chat, with the user's profile in its system message.
        tools: The prompt's tool definitions as JSON text, where TRL reads them. Absent if no pair has any.
        chosen: The preferred completion: one assistant message, or a turn with tool calls and results.
        chosen_reward: Its reward, or None if the pair is one of the user's votes.
        chosen_finished: False if `max_new_tokens` truncated it.
        chosen_token_ids: Its tokens as they were sampled, with any reasoning. Absent if it was not sampled.
        rejected: The other completion.
        rejected_reward: As `chosen_reward`.
        rejected_finished: As `chosen_finished`.
        rejected_token_ids: As `chosen_token_ids`.
        source: The value of `--pair_sources` that produced the pair.
        round: The DPO round, from 1. The `label` command has no rounds.
        source_users: The users whose data the pair derives from. None is the population sample.
    """

    user_id: str | None
    prompt: Chat
    tools: NotRequired[str | None]
    chosen: Chat
    chosen_reward: float | None
    chosen_finished: bool
    chosen_token_ids: NotRequired[list[int]]
    rejected: Chat
    rejected_reward: float | None
    rejected_finished: bool
    rejected_token_ids: NotRequired[list[int]]
    source: str
    round: NotRequired[int]
    source_users: NotRequired[list[str | None]]


class TokenizedPair(TypedDict):
    """A row for `DPOTrainer`. Its keys are part of the training key.

    A mask has one item per token of its completion, which is 0 if the token is excluded from the loss.
    """

    prompt_ids: list[int]
    chosen_ids: list[int]
    rejected_ids: list[int]
    chosen_mask: NotRequired[list[int]]
    rejected_mask: NotRequired[list[int]]


class TokenizedExample(TypedDict):
    """A row for `SFTTrainer`, whose prompt labels are `IGNORE_INDEX`. Its keys are in the training key."""

    input_ids: list[int]
    labels: list[int]
