"""Parsing, formatting and escaping of chat messages."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from reward.greetings import is_greeting
from reward.reasoning import REASONING_END_TAG as REASONING_END_TAG
from reward.reasoning import REASONING_START_TAG as REASONING_START_TAG
from reward.reasoning import remove_reasoning
from reward.tool_use import format_completion, format_message, parse_tool_calls, parse_tools, split_tools

# `role` and `content` are strings. `reward.tool_use` describes the optional keys of tool use.
Message = dict[str, Any]
Chat = list[Message]

WORD_JOINER = "\u2060"
# Prefixes of the special tokens of common models, for backends whose tokenizer is unavailable.
COMMON_SPECIAL_TOKEN_PREFIXES = (
    "<|",
    "<\uff5c",
    "<s>",
    "</s>",
    "<bos>",
    "<eos>",
    "<start_of_",
    "<end_of_",
    REASONING_START_TAG,
    REASONING_END_TAG,
    "<tool_",
    "</tool_",
    "[INST]",
    "[/INST]",
    "[SYSTEM_PROMPT]",
    "[/SYSTEM_PROMPT]",
    "[TOOL_",
)


def extract_text(content: Any) -> str:
    """Extract the text of a message's `content`.

    Args:
        content: A string, None, or a list of `{type, text}` parts.

    Returns:
        The concatenated text, which is empty for None.

    Raises:
        ValueError: If `content` has another type, or a part that is not text.
    """
    if content is None:
        return ""
    if isinstance(content, str):
        return str(content)
    if not isinstance(content, list) or not all(isinstance(part, Mapping) for part in content):
        raise ValueError(f"a message's `content` must be text, got {type(content).__name__}")
    if any(part.get("type", "text") != "text" for part in content):
        raise ValueError("a message's `content` has a non-text part, such as an image. Pass text only")
    texts = [part["text"] for part in content if part.get("text") is not None]
    for text in texts:
        if not isinstance(text, str):
            raise ValueError(
                f"the `text` of a message's content part must be a string, got {type(text).__name__}"
            )
    return "".join(texts)


def parse_chat(prompt: Any) -> Chat:
    """Convert a prompt to TRL's conversational format.

    Args:
        prompt: A string, which becomes one user message, or a list of messages.

    Returns:
        A list of `{role, content}` messages with string content, and with their keys of tool use.

    Raises:
        ValueError: If `prompt` is neither a string nor a list of text messages.
    """
    if isinstance(prompt, str):
        return [{"role": "user", "content": str(prompt)}]
    if not isinstance(prompt, list | tuple) or not all(map(_is_message, prompt)):
        raise ValueError("expected text, or a list of messages with `role` and `content`")
    return [parse_message(message) for message in prompt]


def parse_message(value: Mapping[str, Any]) -> Message:
    """Normalize one message, and drop the keys that are not part of the conversation.

    Args:
        value: A mapping with `role`.

    Returns:
        The message.

    Raises:
        ValueError: If its content is not text, or its tool calls or definitions are invalid.
    """
    message: Message = {"role": value["role"], "content": extract_text(value.get("content"))}
    if tool_calls := value.get("tool_calls") or value.get("function_call"):
        message["tool_calls"] = parse_tool_calls(tool_calls)
    if value.get("tools"):
        message["tools"] = parse_tools(value["tools"])
    if value["role"] == "tool":
        for key in ("name", "tool_call_id"):
            if value.get(key):
                message[key] = str(value[key])
    return message


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("role"), str)


def get_prompt_key(prompt: Chat) -> str:
    """Return the key that identifies a prompt in splits and folds.

    A later turn quotes the responses that were chosen before it, so all turns of a conversation share a key.
    Greetings are skipped, because unrelated conversations open with the same one.

    Args:
        prompt: The conversation.

    Returns:
        The first user message that is not a greeting, or else the last, case-folded and with normalized
        whitespace. Empty if there is no user message.
    """
    index = find_subject_index(prompt)
    return "" if index is None else " ".join(prompt[index]["content"].casefold().split())


def find_subject_index(prompt: Chat) -> int | None:
    """Return the index of the first user message that is not a greeting, or else of the last, if any."""
    user_indices = [index for index, message in enumerate(prompt) if message["role"] == "user"]
    for index in user_indices:
        if index == user_indices[-1]:
            return index
        if not is_greeting(prompt[index]["content"], reply=prompt[index + 1]["content"]):
            return index
    return None


def get_chat_identity(chat: Chat) -> tuple[str, ...]:
    """Return a hashable value that is equal for conversations with the same text and tool calls."""
    return tuple(
        [format_message(message) if "tool_calls" in message else message["content"] for message in chat]
    )


def format_transcript(prompt: Chat) -> str:
    """Format a conversation as plain text.

    Args:
        prompt: The conversation.

    Returns:
        The content of a single message, or else one `Role: content` paragraph per message. Tool definitions
        are the first paragraph, and tool calls follow the content of their message.
    """
    _, tools = split_tools(prompt)
    if len(prompt) == 1 and not tools:
        return format_message(prompt[0])
    paragraphs = [f"Available tools: {json.dumps(tools, ensure_ascii=False)}"] if tools else []
    for message in prompt:
        paragraphs.append(f"{message['role'].capitalize()}: {format_message(message)}")
    return "\n\n".join(paragraphs)


def extract_final_answer(completion: Any) -> str:
    """Extract the part of a completion that is judged.

    Args:
        completion: A string, or a list of messages.

    Returns:
        The last assistant message, without reasoning blocks or surrounding whitespace. If the last assistant
        turn calls tools, the whole turn with its calls and results (see `format_completion`).

    Raises:
        ValueError: If `completion` is neither a string nor a list of text messages.
    """
    if isinstance(completion, str):
        return remove_reasoning(completion)
    turn: Chat = []
    for message in reversed(parse_chat(completion)):
        if message["role"] == "assistant":
            turn.append({**message, "content": remove_reasoning(message["content"])})
        elif message["role"] == "tool":
            turn.append(message)
        elif turn:
            break
    if any("tool_calls" in message for message in turn):
        return format_completion(turn[::-1])
    return next((message["content"] for message in turn if message["role"] == "assistant"), "")


class SpecialTokenEscaper:
    """Makes special tokens tokenize as plain text, by inserting `WORD_JOINER` after their first character.

    It operates on text rather than token IDs, so it works with any library that later tokenizes the text.

    Args:
        special_tokens: The tokens, or token prefixes, to escape. Matching ignores case.
    """

    def __init__(self, special_tokens: Iterable[str]) -> None:
        tokens = list(special_tokens)
        token_pattern = "|".join(sorted(map(re.escape, tokens)))
        # A lookahead on the first character keeps matching fast for thousands of special tokens.
        first_characters = {re.escape(token[0]) for token in tokens}
        lookahead = "|".join(first_characters) or "(?!)"  # With no tokens, nothing matches.
        self._pattern = re.compile(f"(?={lookahead})(?:{token_pattern})", re.IGNORECASE)

    def __call__(self, text: str) -> str:
        """Return `text` with every special token escaped."""
        return self._pattern.sub(_insert_word_joiner, text)


def _insert_word_joiner(match: re.Match[str]) -> str:
    token = match[0]
    return token[0] + WORD_JOINER + token[1:]
