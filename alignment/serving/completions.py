"""Conversion between a client's chat completion bodies and the upstream's."""

import uuid
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from alignment.inference.prompt_format import PromptFormat
from alignment.serving.schemas import EXTENSION_KEY, ChatCompletionRequest
from reward.chat import Chat
from reward.data.fields import parse_user_id
from reward.data.messages import parse_messages
from reward.errors import InputError
from reward.models.backends.openai_schema import ChatCompletion, Choice
from reward.models.message_formats import serialize_tool_arguments
from reward.serving.limits import describe_oversized_field
from reward.tool_use import JsonObject, attach_tools, parse_completion

# The upstream needs no user ID, and the others are rebuilt.
REPLACED_FIELDS = {"user", "safety_identifier", "messages", "tools", "chat_template_kwargs", EXTENSION_KEY}
TOOL_OPTIONS = ("tool_choice", "parallel_tool_calls")
TOKEN_COUNT_KEYS = ("prompt_tokens", "completion_tokens", "total_tokens")
END_OF_STREAM_EVENT = b"data: [DONE]\n\n"


def parse_request(request: ChatCompletionRequest, max_field_characters: int) -> tuple[str | None, Chat]:
    """Return a request's user ID, and its conversation as training reads one, with its tools attached.

    The ID is `user` or, if that is absent, `safety_identifier`.

    Raises:
        InputError: If the ID or a message is invalid, or a message or `tools` is over the limit.
    """
    try:
        for name, value in [
            *(("messages", message) for message in request.messages),
            ("tools", request.tools),
        ]:
            if cause := describe_oversized_field({name: value}, max_field_characters):
                raise ValueError(cause)
        if (request.model_extra or {}).get("functions"):
            raise ValueError("`functions` is not supported. Use `tools`")
        chat = parse_messages(request.messages)
        if not any(message["role"] == "user" for message in chat):
            raise ValueError("`messages` must have a user message")
        user_id = parse_user_id(request.user) or parse_user_id(request.safety_identifier)
        return user_id, attach_tools(chat, request.tools)
    except ValueError as error:
        raise InputError(f"Invalid request body: {error}.") from None


def build_upstream_body(
    request: ChatCompletionRequest, chat: Chat, prompt_format: PromptFormat
) -> JsonObject:
    """Return the client's request, with `chat` in the run's prompt format in place of its messages."""
    arguments = prompt_format.build_arguments(chat)
    body = request.model_dump(exclude=REPLACED_FIELDS, exclude_unset=True)
    body["messages"] = arguments["messages"]
    if "tools" in arguments:
        body["tools"] = arguments["tools"]
    else:
        for name in TOOL_OPTIONS:  # Servers reject them in a request that has no `tools`.
            body.pop(name, None)
    template_kwargs = arguments.get("extra_body", {}).get("chat_template_kwargs", {})
    if template_kwargs or request.chat_template_kwargs:
        body["chat_template_kwargs"] = {**template_kwargs, **(request.chat_template_kwargs or {})}
    return body


def disable_streaming(body: JsonObject) -> JsonObject:
    """Return a request for the whole completion at once."""
    return {name: value for name, value in body.items() if name not in ("stream", "stream_options")}


def parse_first_choice(completion: Any) -> Choice:
    """Validate the upstream's response, and return its first choice.

    Raises:
        HTTPException: With status 502, if it is not a chat completion.
    """
    try:
        return ChatCompletion.model_validate(completion).choices[0]
    except ValidationError:
        raise HTTPException(
            HTTPStatus.BAD_GATEWAY, "The upstream's reply was not a chat completion."
        ) from None


def extract_tool_calls(completion: JsonObject) -> None:
    """Convert, in place, the calls that a policy with no tool format wrote as text to `tool_calls`."""
    for choice in completion["choices"]:
        message = choice["message"]
        # Any further message starts with a tool result, which the policy made up.
        parsed_message = parse_completion(message.get("content") or "")[0]
        if message.get("tool_calls") or not parsed_message.get("tool_calls"):
            continue
        [serialized_message] = serialize_tool_arguments([parsed_message])
        message["content"] = serialized_message["content"] or None
        message["tool_calls"] = [
            {**call, "id": f"call_{uuid.uuid4().hex}"} for call in serialized_message["tool_calls"]
        ]
        if choice["finish_reason"] == "stop":
            choice["finish_reason"] = "tool_calls"


def sum_usage(completions: Sequence[JsonObject]) -> dict[str, int]:
    """Return the total token counts of several upstream responses."""
    totals = dict.fromkeys(TOKEN_COUNT_KEYS, 0)
    for completion in completions:
        for key in TOKEN_COUNT_KEYS:
            totals[key] += (completion.get("usage") or {}).get(key) or 0
    return totals


def format_event(value: object) -> bytes:
    """Return a JSON value as a server-sent event."""
    return b"data: " + to_json(value) + b"\n\n"


def convert_to_events(completion: JsonObject, include_usage: bool) -> Iterator[bytes]:
    """Yield a finished completion as a stream. The chunk with `finish_reason` has `personal_align`."""
    header = {key: completion.get(key) for key in ("id", "created", "model")}
    header["object"] = "chat.completion.chunk"
    extension = {EXTENSION_KEY: completion[EXTENSION_KEY]} if EXTENSION_KEY in completion else {}
    for index, choice in enumerate(completion["choices"]):
        delta = dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{**call, "index": call_index} for call_index, call in enumerate(calls)]
        content = {"index": index, "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}
        yield format_event({**header, "choices": [content]})
        ending = {"index": index, "delta": {}, "finish_reason": choice["finish_reason"]}
        yield format_event({**header, "choices": [ending], **extension})
    if include_usage:
        yield format_event({**header, "choices": [], "usage": completion.get("usage")})
    yield END_OF_STREAM_EVENT
