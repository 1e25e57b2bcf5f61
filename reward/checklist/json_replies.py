"""The JSON in a reply that no grammar constrained."""

import re

# An unfinished reply has no closing fence.
CODE_FENCE_PATTERN = re.compile(r"```[a-z]*\s*(\{.*?)(?:```(?:\s|\Z)|\Z)", re.DOTALL | re.IGNORECASE)


def extract_json_text(reply: str) -> str:
    """Return the JSON object in the only Markdown code fence of `reply`, or else `reply` itself.

    With several fences, one may be a quotation of the text under judgment, so none is selected.
    """
    reply = reply.strip()
    blocks = [] if reply.startswith("{") else CODE_FENCE_PATTERN.findall(reply)
    return blocks[0] if len(blocks) == 1 else reply
