"""A server's own reason for rejecting a request, without the personal text or the key that it may quote."""

import json
import re
from collections.abc import Iterable

MASK = "…"
MAX_BODY_CHARACTERS = 4000
MAX_REASON_CHARACTERS = 300
# The keys that lead to the message in the error bodies of OpenAI, vLLM, Gemini, Ollama and FastAPI.
MESSAGE_KEYS = ("error", "message", "detail", "msg")
# These words are kept even if the request has them, because no reason is legible without them.
ERROR_WORDS = frozenset(
    {
        *(
            "a",
            "an",
            "and",
            "are",
            "at",
            "be",
            "by",
            "for",
            "from",
            "has",
            "in",
            "is",
            "it",
            "no",
            "not",
            "of",
        ),
        *(
            "on",
            "or",
            "than",
            "that",
            "the",
            "this",
            "to",
            "too",
            "use",
            "was",
            "with",
            "must",
            "only",
            "you",
        ),
        *("content", "context", "error", "input", "invalid", "length", "limit", "long", "maximum", "message"),
        *("messages", "model", "output", "prompt", "request", "role", "size", "system", "token", "tokens"),
    }
)
# An escaped character, a word, or any other character that is not ASCII.
TOKEN_PATTERN = re.compile(r"(?P<opaque>\\+[xuU][0-9a-fA-F]+|[^ -~]+)|\w+", re.ASCII)
MASK_RUN_PATTERN = re.compile(rf"{MASK}(?:\W*{MASK})+")


def describe_server_error(body: str, private_values: Iterable[object]) -> str:
    """Extract the message of an error response, and mask every word that may come from the request.

    Args:
        body: The body of the response.
        private_values: Strings or JSON values whose text must not be shown.

    Returns:
        One line of at most `MAX_REASON_CHARACTERS` characters.
    """
    private_text = ""
    for value in private_values:
        private_text += json.dumps(value).lower()

    def mask_token(match: re.Match[str]) -> str:
        word = match[0].lower()
        is_private = match["opaque"] or (word not in ERROR_WORDS and word in private_text)
        return MASK if is_private else match[0]

    message = " ".join(_extract_message(body)[:MAX_BODY_CHARACTERS].split())
    masked_message = MASK_RUN_PATTERN.sub(MASK, TOKEN_PATTERN.sub(mask_token, message))
    return masked_message[:MAX_REASON_CHARACTERS] or "no reason"


def _extract_message(body: str) -> str:
    """Return the innermost message of a JSON error, or `body` if it has none."""
    try:
        value = json.loads(body)
    except ValueError, RecursionError:
        return body
    while value and isinstance(value, list | dict):
        if isinstance(value, list):
            value = value[0]
        else:
            value = next((value[key] for key in MESSAGE_KEYS if value.get(key)), None)
    return value if isinstance(value, str) else body
