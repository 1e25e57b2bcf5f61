"""Conversion of other APIs' conversation items to messages with a role and content."""

import json
from collections.abc import Mapping
from typing import Any

from reward.data.rows import Row
from reward.json_numbers import restore_numbers

NON_TEXT_ERROR = "a message has images, video or audio. Pass text only"
MEDIA_KEYS = ("images", "image", "videos", "video", "audios", "audio")


def has_media(values: Row) -> bool:
    """Return whether a row or a message refers to an image, a video or audio."""
    return not values.keys().isdisjoint(MEDIA_KEYS) and any(
        isinstance(values.get(key), list | Mapping) and values[key] for key in MEDIA_KEYS
    )


def convert_item(raw: Row) -> Row | None:
    """Convert an item of OpenAI's Responses API, LangChain, Gemini or ChatGPT's export.

    Args:
        raw: One item of a conversation.

    Returns:
        A message in the format of OpenAI's chat completions or of Anthropic, or `raw` if it needs no
        conversion. None for a reasoning item.

    Raises:
        ValueError: If the item is not text.
    """
    if has_media(raw):
        raise ValueError(NON_TEXT_ERROR)
    item_type = raw.get("type")
    if item_type == "reasoning":
        return None
    if item_type == "function_call" and raw.get("name"):
        call = {"id": raw.get("call_id"), "name": raw["name"], "arguments": raw.get("arguments")}
        return {**raw, "role": "tool_call", "content": call}
    if item_type == "function_call_output":
        return {"role": "tool", "content": raw.get("output") or "", "tool_call_id": raw.get("call_id")}
    if item_type and isinstance(raw.get("data"), Mapping):  # LangChain's `messages_to_dict`.
        return {**raw["data"], "role": item_type}
    if isinstance(raw.get("author"), Mapping) and not raw.get("role"):
        raw = {**raw, "role": raw["author"].get("role")}
    if isinstance(raw.get("content"), Mapping) and "parts" in raw["content"]:
        raw = {**raw, "content": None, "parts": raw["content"]["parts"]}
    if isinstance(raw.get("parts"), list) and not raw.get("content"):
        return {**raw, "content": [_convert_part(part) for part in raw["parts"]]}
    if raw.get("refusal") and not raw.get("content"):
        return {**raw, "content": raw["refusal"]}
    return raw


def _convert_part(part: Any) -> Any:
    """Convert a part of Gemini's to a content block of Anthropic's."""
    if not isinstance(part, Mapping):
        return {"text": part} if isinstance(part, str) else part
    call = part.get("functionCall") or part.get("function_call")
    if isinstance(call, Mapping):
        return {**call, "type": "tool_use"}
    result = part.get("functionResponse") or part.get("function_response")
    if isinstance(result, Mapping):
        content = format_tool_result(result.get("response"))
        return {"type": "tool_result", "content": content, "tool_use_id": result.get("id")}
    return {"type": "thinking"} if part.get("thought") else part


def format_tool_result(result: Any) -> Any:
    """Return a result that is a JSON value as JSON text. Text, content parts and None are unchanged."""
    value = restore_numbers(result)
    is_part_list = isinstance(value, list) and any(_is_content_part(item) for item in value)
    if value is None or isinstance(value, str) or is_part_list:
        return result
    return json.dumps(value, ensure_ascii=False, default=str)


def _is_content_part(item: Any) -> bool:
    return isinstance(item, Mapping) and item.get("type") in (
        "text",
        "input_text",
        "output_text",
        "image",
        "image_url",
    )
