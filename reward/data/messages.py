"""Normalization of the message formats that other tools write."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from reward.chat import Chat, Message, extract_text, parse_message
from reward.data.message_items import convert_item, format_tool_result
from reward.data.rows import Row

ROLE_SPELLINGS = {
    "user": ("user", "human", "customer", "client", "prompter", "usermessage"),
    "assistant": (
        "assistant",
        "gpt",
        "chatgpt",
        "ai",
        "bot",
        "chatbot",
        "model",
        "agent",
        "bard",
        "bing",
        "claude",
        "gemini",
        "apimessage",
    ),
    "system": ("system", "developer"),
    "tool": (
        "tool",
        "function",
        "observation",
        "tool_response",
        "tool_result",
        "function_response",
        "ipython",
        "environment",
    ),
    "tool_call": ("tool_call", "function_call"),
}
ROLE_BY_SPELLING = {spelling: role for role, spellings in ROLE_SPELLINGS.items() for spelling in spellings}
PLAIN_ROLES = ("user", "assistant", "system")
PLAIN_KEYS = frozenset(("role", "content", "rating", "feedback", "edit", "timestamp", "id"))
ROLE_KEYS = ("role", "from", "speaker", "sender", "author", "type")
CONTENT_KEYS = ("content", "value", "text", "message", "parts")
CONTENTLESS_MESSAGE_KEYS = ("tool_calls", "function_call", "reasoning_content")

INVALID_MESSAGES_ERROR = "expected text, or a list of messages with `role` and `content`"


class AnnotatedMessage(NamedTuple):
    """A normalized message, and the raw one, which may have keys such as `rating`."""

    message: Message
    raw: Row


def parse_messages(value: Any) -> Chat:
    """Convert text or messages in any supported format to TRL's conversational format.

    Args:
        value: A string, which becomes one user message, or any value that `parse_annotated_messages` accepts.

    Returns:
        The messages.

    Raises:
        ValueError: If `value` has another type, an unknown role, or content that is not text.
    """
    if isinstance(value, str):
        return [{"role": "user", "content": str(value)}]
    return [item.message for item in parse_annotated_messages(value)]


def parse_annotated_messages(value: Any) -> list[AnnotatedMessage]:
    """Normalize a list of messages.

    Args:
        value: Messages in the format of OpenAI, Anthropic, Gemini, LangChain, ShareGPT or ms-swift.

    Returns:
        The messages. One that is only a tool call is merged into the assistant message before it.

    Raises:
        ValueError: If `value` has another type, an unknown role, or content that is not text.
    """
    if not isinstance(value, list | tuple):
        raise ValueError(INVALID_MESSAGES_ERROR)
    items: list[AnnotatedMessage] = []
    for number, raw in enumerate(value, start=1):
        if _is_plain_message(raw):
            items.append(AnnotatedMessage({"role": raw["role"], "content": raw["content"]}, raw))
            continue
        if not isinstance(raw, Mapping):
            raise ValueError(INVALID_MESSAGES_ERROR)
        raw = convert_item(raw)
        if raw is None:
            continue
        if raw.get("human") is not None and not raw.get("role"):  # One turn of ms-swift's ShareGPT format.
            items.append(AnnotatedMessage({"role": "user", "content": extract_text(raw["human"])}, {}))
            if raw.get("assistant") is not None:
                items.append(
                    AnnotatedMessage({"role": "assistant", "content": extract_text(raw["assistant"])}, raw)
                )
            continue
        role = _parse_role(raw, number)
        content = raw["content"] if raw.get("content") is not None else _find_content(raw, number)
        if role == "tool" and not _has_result_block(content):
            content = format_tool_result(content)
        if role == "tool_call":
            _append_tool_call(items, content, raw)
        elif isinstance(content, list):
            items.extend(AnnotatedMessage(message, raw) for message in _split_blocks(role, content, raw))
        else:
            items.append(AnnotatedMessage(parse_message({**raw, "role": role, "content": content}), raw))
    return items


def _is_plain_message(raw: Any) -> bool:
    """Return whether `raw` needs no conversion. Most messages of a large log take this faster path."""
    return (
        type(raw) is dict
        and (len(raw) == 2 or raw.keys() <= PLAIN_KEYS)
        and type(raw.get("content")) is str
        and raw.get("role") in PLAIN_ROLES
    )


def _has_result_block(content: Any) -> bool:
    return isinstance(content, list) and any(
        isinstance(block, Mapping) and block.get("type") == "tool_result" for block in content
    )


def _parse_role(raw: Row, number: int) -> str:
    for key in ROLE_KEYS:
        spelling = raw.get(key)
        if isinstance(spelling, str):
            role = ROLE_BY_SPELLING.get(spelling) or ROLE_BY_SPELLING.get(spelling.strip().lower())
            if role is None:
                raise ValueError(
                    f"message {number} has an unknown `{key}`. Use user, assistant, system or tool"
                )
            return role
    raise ValueError(INVALID_MESSAGES_ERROR)


def _find_content(raw: Row, number: int) -> Any:
    for key in CONTENT_KEYS:
        if raw.get(key) is not None:
            return raw[key]
    if not any(key in raw for key in (*CONTENT_KEYS, *CONTENTLESS_MESSAGE_KEYS)):
        raise ValueError(f"message {number} has no `content`")
    return None


def _append_tool_call(items: list[AnnotatedMessage], call: Any, raw: Row) -> None:
    message = parse_message({"role": "assistant", "tool_calls": call})
    if items and items[-1].message["role"] == "assistant":
        previous_message, previous_raw = items.pop()
        calls = [*previous_message.get("tool_calls", ()), *message.get("tool_calls", ())]
        message = {**previous_message, "tool_calls": calls}
        raw = {**previous_raw, **raw}
    items.append(AnnotatedMessage(message, raw))


def _split_blocks(role: str, blocks: list[Any], raw: Row) -> Iterator[Message]:
    """Convert a list of content parts, in which Anthropic's format also has tool calls and results."""
    text_parts = []
    calls = []
    has_results = False
    for block in blocks:
        if not isinstance(block, Mapping):
            raise ValueError(f"a message's `content` must be text, got a list of {type(block).__name__}")
        block_type = block.get("type")
        if block_type == "tool_use":
            calls.append(block)
        elif block_type == "tool_result":
            has_results = True
            result = {
                "role": "tool",
                "content": format_tool_result(block.get("content")),
                "tool_call_id": block.get("tool_use_id"),
            }
            yield parse_message(result)
        elif block_type in (None, "input_text", "output_text") and "text" in block:
            text_parts.append({"text": block["text"]})
        elif block_type == "refusal":
            text_parts.append({"text": block.get("refusal")})
        elif block_type not in ("thinking", "redacted_thinking", "reasoning"):
            text_parts.append({**block, "type": block_type})
    if text_parts or not has_results:
        tool_calls = calls or raw.get("tool_calls")
        yield parse_message({**raw, "role": role, "content": text_parts, "tool_calls": tool_calls})
