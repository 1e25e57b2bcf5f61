"""Decoding of lists that a CSV export turned into text, and detection of applied chat templates."""

import ast
import json
import re
from typing import Any

from reward.data.rows import Row

# Columns that never hold plain text.
STRUCTURED_COLUMNS = (
    "messages",
    "conversations",
    "conversation",
    "rejected_messages",
    "history",
    "checklist",
    "tools",
)
# Columns of plain text, or of the object whose first key is one of these.
OBJECT_PATTERNS = {
    "input": re.compile(r"""\s*\{\s*["'](?:messages|tools|parallel_tool_calls)["']\s*:"""),
    "feedback": re.compile(r"""\s*\{\s*["'](?:rating|score|thumbs|comment|text)["']\s*:"""),
}
ENCODED_COLUMNS = frozenset((*STRUCTURED_COLUMNS, *OBJECT_PATTERNS))
RESPONSE_COLUMNS = ("chosen", "rejected", "response")

ENCODED_MESSAGES_PATTERN = re.compile(
    r"""\s*\[\s*\{\s*(?:["'](?:role|from)["']\s*:|["'](?:content|value)["']\s*:.*["'](?:role|from)["']\s*:)""",
    re.DOTALL,
)
# NumPy prints an array's items on separate lines, with no commas.
NUMPY_SEPARATOR_PATTERN = re.compile(r"\}\r?\n\s*\{")
TEMPLATE_START_PATTERN = re.compile(
    r"\s*(?:<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>|<\uff5cbegin\u2581of\u2581sentence\uff5c>)?\s*"
    r"(?P<token>(?:<\|im_start\|>|<\|start_header_id\|>|<\|header_start\|>|<start_of_turn>|<\|turn>|<\|start\|>)"
    r"(?=system|user)|<\|(?:system|user)\|>|<\uff5cUser\uff5c>|\[SYSTEM_PROMPT\]|\[INST\](?=.*\[/INST\]))",
    re.DOTALL,
)
TEMPLATE_END_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|eot|>", "<end_of_turn>", "<|end|>", "<|endoftext|>")


def decode_structured_cells(row: dict[str, Any]) -> bool:
    """Replace, in place, JSON or Python text in the columns that hold lists or objects.

    Args:
        row: The raw row.

    Returns:
        Whether the conversation was text, which shows that the source cannot hold lists or objects.

    Raises:
        ValueError: If a cell starts as a list or an object but cannot be parsed.
    """
    is_conversation_encoded = False
    for name in ENCODED_COLUMNS.intersection(row):
        value = row[name]
        if not isinstance(value, str):
            continue
        if OBJECT_PATTERNS[name].match(value) if name in OBJECT_PATTERNS else value.lstrip().startswith("["):
            row[name] = decode_literal(value, name)
            is_conversation_encoded |= name in ("messages", "conversations", "conversation")
    return is_conversation_encoded


def decode_message_cells(row: dict[str, Any], is_conversation_encoded: bool) -> None:
    """Replace, in place, a prompt or responses that are JSON or Python text of messages.

    A response is text if its prompt is a list, because then the source can hold lists. A response that is
    one message outside a list is decoded only if the conversation was text too.

    Args:
        row: The row, with the standard column names.
        is_conversation_encoded: The result of `decode_structured_cells`.

    Raises:
        ValueError: If a cell starts as messages but cannot be parsed.
    """
    if isinstance(row.get("prompt"), list):
        return
    if _is_encoded_messages(row.get("prompt")):
        row["prompt"] = decode_literal(row["prompt"], "prompt")
        is_conversation_encoded = True
    cells = {name: row[name] for name in RESPONSE_COLUMNS if row.get(name)}
    for name, cell in cells.items():
        if is_conversation_encoded and isinstance(cell, str) and cell.startswith("{"):
            cells[name] = f"[{cell}]"
    if all(map(_is_encoded_messages, cells.values())):
        for name, cell in cells.items():
            row[name] = decode_literal(cell, name)


def _is_encoded_messages(value: object) -> bool:
    if not isinstance(value, str) or ENCODED_MESSAGES_PATTERN.match(value) is None:
        return False
    return value.rstrip().endswith("]")


def decode_literal(text: str, name: str) -> Any:
    """Decode the JSON or Python literal in the column `name`, or raise `ValueError`."""
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        return ast.literal_eval(NUMPY_SEPARATOR_PATTERN.sub("}, {", text.strip()))
    except ValueError, SyntaxError, TypeError, MemoryError:
        raise ValueError(
            f"`{name}` is a list or an object as text, which is neither valid JSON nor a Python literal. "
            "Export the dataset as JSONL or Parquet"
        ) from None


def check_no_chat_template(row: Row) -> None:
    """Refuse text that a chat template has formatted, whose tokens would be trained on as the user's words.

    Args:
        row: A row with a `prompt`, and optionally with `chosen` and `rejected`, or with `response`.

    Raises:
        ValueError: If the prompt is text that starts with a template's role token, or if every response to
            a text prompt ends with an end-of-turn token.
    """
    prompt = row.get("prompt")
    if not isinstance(prompt, str):
        return
    names = ("chosen", "rejected") if "chosen" in row else ("response",)
    responses = [row.get(name) for name in names]
    if match := TEMPLATE_START_PATTERN.match(prompt):
        cause = f"`prompt` already has a chat template applied (it starts with {match['token']})"
    elif all(isinstance(text, str) and text.rstrip().endswith(TEMPLATE_END_TOKENS) for text in responses):
        cause = f"`{names[0]}` already has a chat template applied (it ends with its end-of-turn token)"
    else:
        return
    raise ValueError(f"{cause}. Pass the messages, or plain text")
