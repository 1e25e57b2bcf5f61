"""Exclusion of tool results from the loss. The policy reads them, but does not write them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from reward.chat import Chat, Message
from reward.models.protocol import Generation
from reward.models.template import ChatTemplate
from reward.tool_use import format_completion

type Collator = Callable[[list[dict[str, Any]]], dict[str, Any]]

# Two texts whose first and last tokens differ. Substituting them for a message's content locates it.
MARKERS = ("A", "7")
PROBE_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"function": {"name": "f", "arguments": {}}}],
}
PROBE_RESULT: Message = {"role": "tool", "content": MARKERS[0]}
PROBE_ANSWER: Message = {"role": "assistant", "content": MARKERS[0]}


def build_loss_mask(messages: Chat, token_ids: Sequence[int], template: ChatTemplate) -> list[int]:
    """Mark the tokens of a completion that the policy generates.

    Args:
        messages: One assistant turn, with its tool calls and results.
        token_ids: Its tokens, from `template.encode_completion`.
        template: The policy's chat template.

    Returns:
        0 for each token from the end of a tool call to the start of the next assistant message, else 1.
    """
    mask = [1] * len(token_ids)
    result_indices = [index for index, message in enumerate(messages) if message["role"] == "tool"]
    if not result_indices:
        return mask
    end_of_call_id = _find_end_of_call(template)
    footer_ids = _find_result_footer(template)
    for index in result_indices:
        ids_before, ids_after = _split_at_content(messages, index, template)
        start = len(ids_before)
        if end_of_call_id in ids_before:
            start -= ids_before[::-1].index(end_of_call_id)
        if not mask[start - 2]:  # Gemma 4 starts each result with the token that ends a call.
            start -= 1
        end = len(token_ids) - len(ids_after) + _count_shared_tokens(ids_after, footer_ids)
        mask[start:end] = [0] * (end - start)
    return mask


def _find_end_of_call(template: ChatTemplate) -> int:
    """Return the last token of a call that has a result. OLMo ends a call with no result differently."""
    call_ids = _encode_messages([PROBE_CALL], template)
    turn_ids = _encode_messages([PROBE_CALL, PROBE_RESULT], template)
    ends_differently = _count_shared_tokens(call_ids, turn_ids) == len(call_ids) - 1
    return turn_ids[len(call_ids) - 1] if ends_differently else call_ids[-1]


def _find_result_footer(template: ChatTemplate) -> list[int]:
    """Return the tokens between the content of a tool result and that of the next assistant message."""
    messages = [PROBE_CALL, PROBE_RESULT, PROBE_ANSWER]
    _, ids_after_result = _split_at_content(messages, 1, template)
    ids_before_answer, _ = _split_at_content(messages, 2, template)
    return ids_before_answer[len(_encode_messages(messages, template)) - len(ids_after_result) :]


def _split_at_content(messages: Chat, index: int, template: ChatTemplate) -> tuple[list[int], list[int]]:
    """Return the tokens before and after the content of `messages[index]`."""
    first_ids, second_ids = [
        _encode_messages(
            [*messages[:index], {**messages[index], "content": marker}, *messages[index + 1 :]], template
        )
        for marker in MARKERS
    ]
    prefix_length = _count_shared_tokens(first_ids, second_ids)
    suffix_length = _count_shared_tokens(first_ids[prefix_length:][::-1], second_ids[prefix_length:][::-1])
    return first_ids[:prefix_length], first_ids[len(first_ids) - suffix_length :]


def _encode_messages(messages: Chat, template: ChatTemplate) -> list[int]:
    return template.encode_completion(Generation(format_completion(messages), finished=True))


def _count_shared_tokens(first_ids: list[int], second_ids: list[int]) -> int:
    return len(commonprefix([first_ids, second_ids]))  # noqa: RUF071


@dataclass(frozen=True)
class LossMaskCollator:
    """Applies the `chosen_mask` and `rejected_mask` of `TokenizedPair` rows to a batch's `completion_mask`.

    Attributes:
        collator: TRL's `DataCollatorForPreference`, which pads on the right. No row needs its truncation.
    """

    collator: Collator

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the batch: the chosen completions of `rows`, and then the rejected ones."""
        batch = self.collator(rows)
        for index, row in enumerate(rows):
            if "chosen_mask" not in row:
                continue
            start = len(row["prompt_ids"])
            for batch_index, mask in ((index, row["chosen_mask"]), (len(rows) + index, row["rejected_mask"])):
                completion_mask = batch["completion_mask"][batch_index]
                completion_mask[start : start + len(mask)] = completion_mask.new_tensor(mask)
        return batch
