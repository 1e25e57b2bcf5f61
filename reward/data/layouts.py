"""Conversion of other tools' row layouts to the standard columns.

The result has `prompt`, `chosen` and `rejected`; or `prompt` and `response`; or `messages`, for a chat log.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from reward.chat import Chat, extract_text
from reward.data.comparisons import create_message
from reward.data.encoded_cells import check_no_chat_template, decode_message_cells, decode_structured_cells
from reward.data.messages import parse_messages
from reward.data.open_webui import convert_open_webui_row, is_open_webui_row
from reward.data.rows import Row, is_missing_marker
from reward.json_numbers import restore_numbers
from reward.tool_use import attach_tools

MutableRow = dict[str, Any]

# For each standard column, other tools' names for it. The first that has a value applies.
COLUMN_ALIASES = {
    "messages": ("conversations", "conversation"),
    "chosen": ("preferred_output", "preferred_completion", "chosen_response"),
    "rejected": ("non_preferred_output", "non_preferred_completion", "rejected_response"),
    "response": ("completion", "output"),
    "rating": ("kto_tag",),
    "profile": ("custom_instructions",),
    "system": ("system_prompt",),
    "tools": ("functions",),
}
ALIAS_NAMES = frozenset(alias for aliases in COLUMN_ALIASES.values() for alias in aliases)
PROMPT_ALIASES = ("instruction", "query", "input")
SPEAKER_PATTERN = re.compile(
    r"^[ \t]*[\[*#]* ?(user|human|assistant|ai|model|chatgpt|gemini)(?:\]:?|\**:\**)",
    re.IGNORECASE | re.MULTILINE,
)


def convert_layout(raw_row: Row) -> MutableRow:
    """Convert a row of OpenAI, LLaMA-Factory, ms-swift, Open WebUI or BESPOKE's chat histories.

    Args:
        raw_row: The row, with normalized column names.

    Returns:
        A copy with the standard columns. Other columns are unchanged.

    Raises:
        ValueError: If the row is invalid for its layout.
    """
    if is_open_webui_row(raw_row):
        return convert_open_webui_row(raw_row)
    row = dict(raw_row)
    is_conversation_encoded = decode_structured_cells(row)
    if not ALIAS_NAMES.isdisjoint(row):
        _apply_aliases(row)
    decode_message_cells(row, is_conversation_encoded)
    _convert_bespoke_history(row)
    if isinstance(row.get("input"), Mapping) and "messages" in row["input"]:  # OpenAI's preference format.
        request = row.pop("input")
        row["prompt"] = request["messages"]
        row["tools"] = request.get("tools") or row.get("tools")
    _convert_implicit_chosen(row)

    if row.get("messages") and not _has_response(row):
        row.pop("chosen", None)
        if row.get("prompt"):
            _prepend_prompt(row)
        return row
    messages = row.pop("messages", None)
    if messages and not row.get("prompt"):
        row["prompt"] = messages
    if row.get("response") and not row.get("chosen") and not row.get("rejected"):
        row.pop("chosen", None)  # A table of mixed feedback has every column.
        row.pop("rejected", None)
    _assemble_prompt(row)
    return row


def _has_response(row: Row) -> bool:
    return bool(row.get("chosen") or row.get("rejected") or row.get("response"))


def _apply_aliases(row: MutableRow) -> None:
    profile_parts = [row.get("profile"), row.get("custom_instructions")]
    if all(isinstance(part, str) and part.strip() for part in profile_parts):
        row["profile"] = "\n".join(dict.fromkeys(map(str, profile_parts)))
    for name, aliases in COLUMN_ALIASES.items():
        for alias in aliases:
            if alias not in row or row.get(name) not in (None, ""):
                continue
            if name not in ("messages", "tools") or isinstance(
                row[alias], list
            ):  # It may be an ID or a label.
                row[name] = row[alias]
    match row.get("conversations"):
        case [{"from": "system"}, *_]:
            row.pop("system", None)  # In LLaMA-Factory, the message overrides the column.


def _prepend_prompt(row: MutableRow) -> None:
    """Prepend the `prompt` column to `messages` that only continue it."""
    if [message["role"] for message in parse_messages(row["messages"])[:1]] == ["assistant"]:
        row["messages"] = [*parse_messages(row["prompt"]), *row["messages"]]


def _convert_bespoke_history(row: MutableRow) -> None:
    """Convert a row of `user, history`, whose history is one conversation as text or as messages."""
    if (
        "user" not in row
        or not row.get("history")
        or not row.keys() <= {"user", "id", "history", "timestamp"}
    ):
        return
    row["user_id"] = row.pop("user")
    history = row.pop("history")
    if isinstance(history, str) and history.lstrip().startswith("{"):
        history = json.loads(history).get("messages")
    row["messages"] = _parse_transcript(history) if isinstance(history, str) else history


def _parse_transcript(history: str) -> Chat:
    _, *segments = SPEAKER_PATTERN.split(history)
    if not segments:
        raise ValueError("`history` must be a list, or a transcript with User: and Assistant: lines")
    messages = []
    for speaker, content in zip(segments[::2], segments[1::2], strict=True):
        role = "user" if speaker.lower() in ("user", "human") else "assistant"
        messages.append(create_message(role, content.strip()))
    return messages


def _convert_implicit_chosen(row: MutableRow) -> None:
    """Convert the pairs with no `chosen` column: ms-swift's, and LLaMA-Factory's older Alpaca pairs."""
    if row.get("chosen"):
        return
    response = row.get("response")
    if isinstance(response, list) and len(response) == 2 and all(isinstance(text, str) for text in response):
        if "instruction" in row and "output" in row:
            row["chosen"], row["rejected"] = row.pop("response")
    elif row.get("messages") and row.get("rejected_messages"):
        row["chosen"] = row.pop("messages")
        row["rejected"] = row["rejected_messages"]
    elif row.get("rejected_response") and response:
        row["chosen"] = row.pop("response")
    elif row.get("rejected_response") and row.get("messages"):
        row["prompt"], row["chosen"] = split_last_turn(parse_messages(row.pop("messages")))


def split_last_turn(messages: Chat) -> tuple[Chat, Chat]:
    """Split a conversation after its last user message."""
    user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
    prompt_length = user_indices[-1] + 1 if user_indices else len(messages)
    return messages[:prompt_length], messages[prompt_length:]


def _assemble_prompt(row: MutableRow) -> None:
    """Merge Alpaca's `instruction`, `input` and `history` into `prompt`."""
    if "prompt" not in row:
        for alias in PROMPT_ALIASES:
            if row.get(alias):
                row["prompt"] = row[alias]
                break
    if not row.get("prompt"):
        return
    if "winner" not in row:  # An arena's prompts are what its users typed.
        check_no_chat_template(row)
    prompt_input = row.get("input")
    if prompt_input and isinstance(prompt_input, str) and isinstance(row["prompt"], str):
        # A prompt that was rendered from `input` already contains it.
        if row["prompt"] == row.get("instruction") or prompt_input not in row["prompt"]:
            row["prompt"] = f"{row['prompt']}\n{prompt_input}"
    elif prompt_input and isinstance(row["prompt"], str):
        row["prompt"] = (
            f"{row['prompt']}\n{json.dumps(restore_numbers(prompt_input), ensure_ascii=False, default=str)}"
        )
    earlier_messages = _parse_earlier_turns(row.get("history"))
    if earlier_messages:
        row["prompt"] = [*earlier_messages, *parse_messages(row["prompt"])]
        del row["history"]


def _parse_earlier_turns(history: Any) -> Chat:
    """Parse [prompt, response] pairs, messages or a transcript. A `history` of feedback has no turns."""
    if isinstance(history, str) and not is_missing_marker(history):
        return _parse_transcript(history)
    if not isinstance(history, list) or not history:
        return []
    if all(isinstance(turn, Mapping) and (turn.get("role") or turn.get("from")) for turn in history):
        return parse_messages(history)
    messages = []
    if all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in history):
        for prompt, response in history:
            messages.append(create_message("user", extract_text(prompt)))
            messages.append(create_message("assistant", extract_text(response)))
    return messages


def add_row_context(prompt: Chat, row: Row) -> Chat:
    """Add a row's `system` and `tools` columns to its prompt.

    Args:
        prompt: The conversation.
        row: The result of `convert_layout`.

    Returns:
        The conversation with a system message and tool definitions, if the row has them.

    Raises:
        ValueError: If `system` is not text, or `tools` is invalid.
    """
    system = _get_present_value(row, "system")
    if system and not isinstance(system, str | list):
        raise ValueError(f"`system` must be text, got {type(system).__name__}")
    system_text = extract_text(system) if system else ""
    if system_text.strip() and prompt:
        if prompt[0]["role"] != "system":
            prompt = [create_message("system", system_text), *prompt]
        elif system_text not in prompt[0]["content"]:
            prompt = [create_message("system", f"{system_text}\n\n{prompt[0]['content']}"), *prompt[1:]]
    tools = _get_present_value(row, "tools")
    return attach_tools(prompt, tools) if tools else prompt


def _get_present_value(row: Row, name: str) -> Any:
    value = row.get(name)
    return None if isinstance(value, str) and is_missing_marker(value) else value
