"""Tool definitions and tool calls: their normalized form, and their text form.

A prompt keeps them structured, as chat templates of transformers expect them. An assistant message has
`tool_calls`, a result is a message with the role `tool`, and the first user message has the definitions
under `tools`. A response is a string, in which calls and results are tagged blocks.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from reward.json_numbers import restore_numbers

Message = dict[str, Any]
JsonObject = dict[str, Any]

TOOL_BLOCK_PATTERN = re.compile(
    r"^<tool_call>\n(?P<call>[^\n]*)\n</tool_call>$"
    r"|^<tool_response>\n(?P<result>(?:(?!^<tool_response>$).)*?)\n</tool_response>$",
    re.DOTALL | re.MULTILINE,
)


def parse_tool_calls(value: Any) -> list[JsonObject]:
    """Normalize the tool calls of a message.

    Args:
        value: A call or a list of calls, optionally as JSON text. A call has `name` and `arguments`,
            optionally under `function`.

    Returns:
        `{type, function: {name, arguments}}` for each call, with its `id` if it has one. `arguments` is an
        object, unless it is text that is not a JSON object.

    Raises:
        ValueError: If a call has no name.
    """
    calls = []
    for call in _parse_objects(value, "tool_calls"):
        function = call.get("function") or call
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ValueError("each item of `tool_calls` must have a function `name`")
        arguments = _parse_arguments(
            function.get("arguments") or function.get("input") or function.get("args")
        )
        normalized_call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        calls.append({"id": str(call["id"]), **normalized_call} if call.get("id") else normalized_call)
    return calls


def _parse_arguments(arguments: Any) -> Any:
    if not isinstance(arguments, str):
        return arguments or {}
    try:
        decoded_arguments = _decode_json_text(arguments)
    except ValueError, RecursionError:
        return arguments  # A malformed call is valid data, for example as a rejected response.
    return decoded_arguments if isinstance(decoded_arguments, dict) else arguments


def parse_tools(value: Any) -> list[JsonObject]:
    """Normalize tool definitions.

    Args:
        value: A list of JSON schemas of functions, optionally as JSON text.

    Returns:
        The definitions. A bare function schema is wrapped as `{type, function}`.

    Raises:
        ValueError: If `value` is not a list of objects.
    """
    tools = []
    for tool in _parse_objects(value, "tools"):
        declarations = tool.get("functionDeclarations") or tool.get("function_declarations")
        if declarations:  # Gemini's format.
            tools.extend(parse_tools(declarations))
        elif "name" in tool and "function" not in tool:
            tools.append({"type": "function", "function": _convert_bare_function(tool)})
        else:
            tools.append(tool)
    return tools


def _convert_bare_function(function: JsonObject) -> JsonObject:
    """Chat templates read the schema from `parameters`, which Anthropic's format and MCP name otherwise."""
    return {
        "parameters" if key in ("input_schema", "inputSchema") else key: value
        for key, value in function.items()
        if (key, value) != ("type", "function")
    }


def _parse_objects(value: Any, name: str) -> list[JsonObject]:
    try:
        items = _decode_json_text(value)
        objects = [_decode_json_text(item) for item in (items if isinstance(items, list) else [items])]
        json.dumps(objects)
    except ValueError, TypeError, RecursionError:
        raise ValueError(f"`{name}` must be a list of JSON objects, and is not valid JSON") from None
    if not all(isinstance(item, dict) for item in objects):
        raise ValueError(f"`{name}` must be a list of JSON objects")
    return objects


def _decode_json_text(value: Any) -> Any:
    """Return a copy of `value`, decoded if it is text. Excessive nesting raises `RecursionError`."""
    return restore_numbers(json.loads(value) if isinstance(value, str) else value)


def attach_tools(prompt: Sequence[Message], tools: Any) -> list[Message]:
    """Add tool definitions to a prompt.

    Args:
        prompt: The conversation.
        tools: Any value that `parse_tools` accepts, or an empty value.

    Returns:
        A copy of `prompt` whose first user message has the definitions under `tools`.

    Raises:
        ValueError: If `tools` is invalid.
    """
    messages = list(prompt)
    definitions = parse_tools(tools) if tools else []
    for index, message in enumerate(messages):
        if definitions and message["role"] == "user":
            messages[index] = {**message, "tools": definitions}
            break
    return messages


def split_tools(prompt: Sequence[Message]) -> tuple[list[Message], list[JsonObject] | None]:
    """Separate a prompt into the two arguments of a chat template or a chat completion request.

    Args:
        prompt: The conversation.

    Returns:
        The messages without the key `tools`, and the last tool definitions in them, or None.
    """
    messages = []
    tools = None
    for message in prompt:
        tools = message.get("tools") or tools
        messages.append({key: value for key, value in message.items() if key != "tools"})
    return messages, tools


def format_message(message: Message) -> str:
    """Return the content of `message`, followed by a `<tool_call>` block for each of its calls."""
    if not message.get("tool_calls"):
        return str(message["content"])
    blocks = [message["content"]] if message["content"] else []
    for call in message["tool_calls"]:
        blocks.append(f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>")
    return "\n".join(blocks)


def format_completion(messages: Sequence[Message]) -> str:
    """Convert one assistant turn, which may include tool calls and their results, to a response string."""
    blocks = []
    for message in messages:
        if message["role"] == "tool":
            blocks.append(f"<tool_response>\n{message['content']}\n</tool_response>")
        else:
            blocks.append(format_message(message))
    return "\n".join(blocks)


def parse_completion(response: str) -> list[Message]:
    """Convert a response string to messages for a chat template. This inverts `format_completion`.

    Args:
        response: The response.

    Returns:
        The assistant messages and tool results, without call IDs. A response with no valid tool call is one
        assistant message.
    """
    messages: list[Message] = []
    position = 0
    for match in TOOL_BLOCK_PATTERN.finditer(response):
        text = response[position : match.start()].removesuffix("\n")
        if position:
            text = text.removeprefix("\n")
        if match["call"] is not None:
            try:
                calls = parse_tool_calls(match["call"])
            except ValueError:
                continue
            if text or not messages or messages[-1]["role"] == "tool":
                messages.append({"role": "assistant", "content": text, "tool_calls": []})
            messages[-1]["tool_calls"].extend(calls)
        elif messages and not text:
            messages.append({"role": "tool", "content": match["result"]})
        else:
            continue
        position = match.end()
    if not messages:
        return [{"role": "assistant", "content": response}]
    if final_text := response[position:].removeprefix("\n"):
        messages.append({"role": "assistant", "content": final_text})
    return messages
