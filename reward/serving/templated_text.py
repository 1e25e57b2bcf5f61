"""Recovery of messages from text that a chat template has formatted, as OpenRLHF sends it."""

import re
from itertools import islice

from reward.chat import Chat
from reward.checklist.prompts import PROFILE_PREFIX, PROFILE_SUFFIX
from reward.data.messages import ROLE_BY_SPELLING
from reward.reasoning import REASONING_START_TAG

_ROLE = "(system|developer|user|assistant|model|tool|ipython)"
# The start of a turn in ChatML, Gemma, Llama, gpt-oss, Phi and GLM, DeepSeek, and Mistral.
TURN_START_PATTERN = re.compile(
    rf"(?:<\|im_start\|>|<start_of_turn>|<\|turn>){_ROLE}(?:\n|<\|im_sep\|>)"
    rf"|<\|(?:start_header_id|header_start)\|>{_ROLE}<\|(?:end_header_id|header_end)\|>"
    rf"|<\|start\|>{_ROLE}(?:<\|channel\|>final)?(?:<\|message\|>|\Z)"
    rf"|<\|{_ROLE}\|>"
    r"|<\uff5c(User|Assistant)\uff5c>"
    r"|\[(SYSTEM_PROMPT|INST|/INST)\]"
)
MISTRAL_ROLES = {"system_prompt": "system", "inst": "user", "/inst": "assistant"}
# The tokens that begin a sequence, or end a turn. gpt-oss's `<|end|>` also separates its channels.
BOUNDARY_TOKEN_PATTERN = re.compile(
    r"<\|(?:im_end|eot_id|eom_id|eot|eom|end|return|call|endoftext|end_of_text|begin_of_text|startoftext|user)\|>"
    r"|<(?:/?s|bos|eos|sop|end_of_turn|turn\|)>|<\uff5c(?:begin|end)\u2581of\u2581sentence\uff5c>"
    r"|\[/SYSTEM_PROMPT\]|\[gMASK\]"
)
MAX_TOKEN_LENGTH = 32
SPECIAL_TOKEN_PATTERN = re.compile(r"<[|\uff5c]\w+[|\uff5c]>")
NON_SPACE_PATTERN = re.compile(r"\S")
MIN_OVERLAP_LENGTH = 32


def parse_templated_prompt(text: str) -> Chat:
    """Split a formatted prompt into its messages.

    Args:
        text: A prompt in a known chat template, or plain text, which is one user message.

    Returns:
        The messages, without the start of the assistant's turn. Tool calls stay text.

    Raises:
        ValueError: If `text` has special tokens of an unknown template.
    """
    starts = list(TURN_START_PATTERN.finditer(text))
    if not starts:
        if SPECIAL_TOKEN_PATTERN.search(text):
            raise ValueError("the prompt's chat template is unknown. Add `prompt` to the label's JSON object")
        return [{"role": "user", "content": text}]

    messages = []
    if preamble := BOUNDARY_TOKEN_PATTERN.sub("", text[: starts[0].start()]).strip():
        messages.append({"role": "system", "content": preamble})
    ends = [start.start() for start in starts[1:]] + [len(text)]
    for start, end in zip(starts, ends, strict=True):
        spelling = next(filter(None, start.groups())).lower()
        role = MISTRAL_ROLES.get(spelling) or ROLE_BY_SPELLING[spelling]
        messages.append({"role": role, "content": _remove_end_tokens(text[start.end() : end]).strip()})
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def extract_profile(chat: Chat) -> tuple[Chat, str]:
    """Remove the profile from whichever message a template put it in.

    Returns:
        The remaining messages, and the profile, which is empty if there is none.
    """
    for index, message in enumerate(chat):
        before, _, remainder = message["content"].partition(PROFILE_PREFIX)
        profile, suffix, after = remainder.partition(PROFILE_SUFFIX)
        if suffix:
            content = (before + after).strip()
            replacement = [{**message, "content": content}] if content else []
            return [*chat[:index], *replacement, *chat[index + 1 :]], profile
    return chat, ""


def extract_completion(sequence: str, prompt: str) -> str:
    """Return the part of a decoded sequence that follows its prompt, without end-of-turn tokens.

    Args:
        sequence: The decoded prompt and completion. Decoding may have changed the prompt's whitespace, and
            the trainer may have truncated its start.
        prompt: The formatted prompt.

    Raises:
        ValueError: If `sequence` does not start with the end of `prompt`.
    """
    if sequence.startswith(prompt):
        completion = sequence.removeprefix(prompt)
    else:
        sequence = sequence.lstrip("\ufffd")  # Truncation can split a character.
        overlap_length = _find_overlap_length("".join(sequence.split()), "".join(prompt.split()))
        last_match = next(islice(NON_SPACE_PATTERN.finditer(sequence), overlap_length - 1, None))
        completion = sequence[last_match.end() :].lstrip()
    if prompt.rstrip().endswith(REASONING_START_TAG):
        completion = REASONING_START_TAG + completion
    return _remove_end_tokens(completion)


def _find_overlap_length(sequence: str, prompt: str) -> int:
    """Return the length of the longest suffix of `prompt` that `sequence` starts with."""
    head = sequence[: min(MIN_OVERLAP_LENGTH, len(prompt))]
    index = prompt.find(head) if head else -1
    while index >= 0:
        length = len(prompt) - index
        # The first comparison is in constant time, and rejects most positions of a repetitive prompt.
        if sequence.endswith(prompt[-MIN_OVERLAP_LENGTH:], 0, length) and sequence.startswith(prompt[index:]):
            return length
        index = prompt.find(head, index + 1)
    raise ValueError("`query` does not start with its prompt")


def _remove_end_tokens(text: str) -> str:
    end = len(text.rstrip())
    while True:
        matches = list(BOUNDARY_TOKEN_PATTERN.finditer(text, max(0, end - MAX_TOKEN_LENGTH), end))
        if not matches or matches[-1].end() < end:
            return text[:end].rstrip()
        end = matches[-1].start()
