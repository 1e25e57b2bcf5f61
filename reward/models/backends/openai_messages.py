"""Conversion of chats to a server's messages, and of its replies to responses."""

import json
from collections.abc import Callable
from functools import cached_property

from reward.chat import Chat
from reward.models.backends.openai_client import ChatResult, OpenAIChatClient, Rejection
from reward.models.backends.openai_dialect import ServerDialect
from reward.models.backends.openai_schema import ChatRequest, Choice
from reward.models.message_formats import (
    escape_strings,
    has_tool_use,
    inline_tool_use,
    link_tool_results,
    remove_system_role,
    serialize_tool_arguments,
)
from reward.models.probe_chats import PROBE_SYSTEM_CHAT, PROBE_TOOL_CHAT, PROBE_TOOLS
from reward.models.protocol import REFUSAL_FAILURE, Generation, SamplingParams
from reward.reasoning import REASONING_END_TAG, REASONING_START_TAG, remove_reasoning
from reward.tool_use import JsonObject, format_message, parse_tool_calls, split_tools


class ServedMessageFormat:
    """Formats chats for a server. It probes for the system role and for tools when a chat first has them.

    Args:
        client: The server's client.
        model_id: The model to probe.
        dialect: The parameters that the server accepts.
        escape_text: Escapes special tokens.
    """

    def __init__(
        self,
        client: OpenAIChatClient,
        model_id: str,
        dialect: ServerDialect,
        escape_text: Callable[[str], str],
    ) -> None:
        self._client = client
        self._model_id = model_id
        self._dialect = dialect
        self._escape_text = escape_text

    def format(self, chat: Chat) -> tuple[Chat, list[JsonObject] | None]:
        """Return the `messages` and the `tools` of a request for `chat`."""
        messages, tools = split_tools(escape_strings(chat, self._escape_text))
        if has_tool_use(chat):
            if self._accepts_tools:
                messages = serialize_tool_arguments(link_tool_results(messages))
            else:
                messages = inline_tool_use(messages, tools)
                tools = None
        if any(message["role"] == "system" for message in messages) and not self._accepts_system_role:
            messages = remove_system_role(messages)
        return messages, tools

    @cached_property
    def _accepts_system_role(self) -> bool:
        return isinstance(self._client.send_probe(self._build_probe(PROBE_SYSTEM_CHAT)), Choice)

    @cached_property
    def _accepts_tools(self) -> bool:
        """Whether the server accepts tools and its template prints each part, which some silently omit."""
        messages = serialize_tool_arguments(link_tool_results(PROBE_TOOL_CHAT))
        request = self._build_probe(messages)
        request["tools"] = PROBE_TOOLS
        result = self._client.send_probe(request)
        if isinstance(result, Rejection):
            return False
        token_count = result.usage.prompt_tokens
        if not token_count:
            return True
        for word in ("PROBE_DEFINITION", "PROBE_VALUE", "PROBE_RESULT"):
            padded_request = json.loads(json.dumps(request).replace(word, f"{word}_{word}"))
            padded_result = self._client.send_probe(padded_request)
            if isinstance(padded_result, Rejection) or padded_result.usage.prompt_tokens == token_count:
                return False
        return True

    def _build_probe(self, messages: Chat) -> ChatRequest:
        return self._dialect.build_request(self._model_id, messages, SamplingParams(max_new_tokens=1))


def parse_generation(result: ChatResult, opens_reasoning: bool = False) -> Generation:
    """Convert a server's reply to a completion.

    Args:
        result: The reply, or the cause of the request's failure.
        opens_reasoning: Whether the model's chat template ends inside a reasoning block.

    Returns:
        The completion, with tool calls as `format_completion` writes them.
    """
    if isinstance(result, str):
        return Generation("", finished=False, failure=result)
    message = result.message
    if message.refusal or result.finish_reason == "content_filter":
        return Generation(message.refusal or "", finished=True, failure=REFUSAL_FAILURE)
    if not result.is_finished and not result.is_truncated:
        return Generation("", finished=False, failure="the server abandoned its reply")

    finished = result.is_finished
    content = message.content or ""
    # A finished reply with no end tag is an answer: the server or a schema excluded the reasoning.
    if opens_reasoning and not message.reasoning and (REASONING_END_TAG in content or not finished):
        content = remove_reasoning(REASONING_START_TAG + content)
    elif result.has_reasoning:
        content = remove_reasoning(content)
    calls = parse_tool_calls([call.model_dump() for call in message.tool_calls or ()])
    return Generation(format_message({"content": content, "tool_calls": calls}), finished)
