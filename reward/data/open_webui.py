"""Conversion of a row of Open WebUI's feedback export to a chat log row."""

import html
import json
import re
from collections.abc import Mapping
from typing import Any

from reward.data.ratings import parse_rating
from reward.data.rows import Row

THUMBS_BY_RATING: dict[float | None, str] = {1: "up", -1: "down"}  # 0 is a draw in an arena.
# Open WebUI stores reasoning and tool use as HTML inside a response.
DETAILS_PATTERN = re.compile(
    r'<details type="(?P<type>reasoning|tool_calls)"(?P<attributes>[^<>]*)>'
    r"\s*(?:<summary>[^<]*</summary>)?(?P<body>(?:(?!<details\b).)*?)</details>",
    re.DOTALL,
)
ATTRIBUTE_PATTERN = re.compile(r'\b(id|name|arguments|result)="([^"]*)"')


def is_open_webui_row(row: Row) -> bool:
    """Return whether `row` is a feedback record of Open WebUI."""
    return (
        "meta" in row
        and isinstance(row.get("data"), Mapping)
        and ("rating" in row["data"] or "snapshot" in row)
    )


def convert_open_webui_row(row: Row) -> dict[str, Any]:
    """Convert a feedback record.

    Args:
        row: A record with `data`, `meta.message_id`, and the chat's tree of messages under `snapshot`.

    Returns:
        A chat log row whose messages are the branch that ends with the rated message.

    Raises:
        ValueError: If the snapshot is missing, or does not contain the rated message.
    """
    chat = row.get("snapshot")
    while isinstance(chat, Mapping) and "history" not in chat and "messages" not in chat:
        chat = chat.get("chat")
    if not isinstance(chat, Mapping):
        raise ValueError("the Open WebUI record has no chat under `snapshot`. Export the feedback as JSON")
    try:
        branch = _find_branch(chat, row["meta"]["message_id"])
        messages = [message for node in branch for message in _convert_node(node)]
        files = [file for node in branch for file in node.get("files") or ()]
        images = [
            file for file in files if str(file.get("content_type") or file.get("type")).startswith("image")
        ]
        system = (chat.get("params") or {}).get("system")
    except KeyError, TypeError, AttributeError:
        raise ValueError(
            "the Open WebUI record's `meta.message_id` is not a message of its `snapshot`"
        ) from None

    feedback = row["data"]
    # A reason is an identifier from a fixed list, such as too_verbose.
    reason = str(feedback.get("reason") or "").replace("_", " ")
    if reason.lower() == "other":
        reason = ""
    comment = ". ".join(filter(None, [reason, str(feedback.get("comment") or "")]))
    return {
        "user_id": row.get("user_id"),
        "messages": messages,
        "system": system,
        "images": images,
        "rating": THUMBS_BY_RATING.get(parse_rating(feedback.get("rating"))),
        "feedback": comment,
        "timestamp": row.get("updated_at") or row.get("created_at"),
    }


def _find_branch(chat: Row, message_id: str) -> list[Row]:
    """Follow `parentId` from a message to the root, and return the messages oldest first."""
    nodes = (chat.get("history") or {}).get("messages") or chat["messages"]
    if isinstance(nodes, Mapping):
        nodes_by_id = dict(nodes)
    else:
        nodes_by_id = {}
        previous_id = None
        for node in nodes:
            nodes_by_id[node["id"]] = {"parentId": previous_id, **node}
            previous_id = node["id"]

    branch: list[Row] = []
    while message_id or not branch:
        node = nodes_by_id.pop(message_id)  # Removal makes a cycle a KeyError.
        branch.append(node)
        message_id = node.get("parentId")
    return branch[::-1]


def _convert_node(node: Row) -> list[Row]:
    """Convert one node to messages: without its reasoning, and with its tool calls and results."""
    content = node["content"]
    if node["role"] == "assistant" and not content and isinstance(node.get("output"), list):
        return node["output"]  # Items of OpenAI's Responses API.
    if node["role"] != "assistant" or not isinstance(content, str) or not DETAILS_PATTERN.search(content):
        return [{"role": node["role"], "content": content}]

    messages: list[Row] = []
    text = ""
    position = 0
    for match in DETAILS_PATTERN.finditer(content):
        text += content[position : match.start()]
        position = match.end()
        if match["type"] == "tool_calls":
            attributes = dict(ATTRIBUTE_PATTERN.findall(match["attributes"]))
            call = {key: _decode_attribute(attributes.get(key, "")) for key in ("id", "name", "arguments")}
            result = _decode_attribute(attributes.get("result", match["body"].strip()))
            messages.append({"role": "assistant", "content": text.strip(), "tool_calls": [call]})
            messages.append({"role": "tool", "content": result, "tool_call_id": call["id"]})
            text = ""
    text = (text + content[position:]).strip()
    if text or not messages:
        messages.append({"role": "assistant", "content": text})
    return messages


def _decode_attribute(value: str) -> str:
    """Undo the HTML escaping, and the JSON encoding of a value that was already text."""
    text = html.unescape(value)
    if not text.startswith('"'):
        return text
    try:
        return str(json.loads(text))
    except ValueError:
        return text
