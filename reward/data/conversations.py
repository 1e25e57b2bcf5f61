"""Which records belong to one conversation, and which of its turns precede a prompt."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from reward.chat import Chat, find_subject_index, get_chat_identity, get_prompt_key
from reward.data.records import Preference, Query, Rating, Statement, is_profile

type _Opening = tuple[str | None, tuple[str, ...]]  # A user ID, and a prompt that has only greetings.


class _Continuation(NamedTuple):
    """A prompt that continues an opening. The longest one has the conversation's subject."""

    message_count: int
    key: str
    reply: str


def list_conversation_keys(records: Sequence[Query]) -> list[str | None]:
    """Return the key that groups each record with the other turns of its conversation.

    Args:
        records: Records of any kind.

    Returns:
        None for a stated profile, and `get_prompt_key` for most other records. A turn that is only a greeting
        gets the key of the conversation in which its user continued it.
    """
    keys = [None if is_profile(record) else get_prompt_key(record.prompt) for record in records]
    continuations: dict[_Opening, set[_Continuation]] = {}
    for record, key in zip(records, keys, strict=True):
        for opening, continuation in _list_continuations(record, key or ""):
            continuations.setdefault(opening, set()).add(continuation)
    if not continuations:
        return keys

    for index, record in enumerate(records):
        candidates = continuations.get((record.user_id, _get_dialogue_identity(record.prompt)))
        if candidates:
            responses = _list_responses(record)
            keys[index] = max(candidates, key=lambda candidate: (candidate.reply in responses, candidate)).key
    return keys


def _list_continuations(record: Query, key: str) -> Iterator[tuple[_Opening, _Continuation]]:
    prompt = record.prompt
    for index in range(find_subject_index(prompt) or 0):
        if prompt[index]["role"] == "user":
            opening = (record.user_id, _get_dialogue_identity(prompt[: index + 1]))
            yield opening, _Continuation(len(prompt), key, prompt[index + 1]["content"])


def _list_responses(record: Query) -> tuple[str, ...]:
    if isinstance(record, Preference):
        return record.chosen, record.rejected
    return (record.response,) if isinstance(record, Rating | Statement) else ()


def _get_dialogue_identity(chat: Chat) -> tuple[str, ...]:
    """Ignore system messages, which may have the current date or a profile."""
    return get_chat_identity([message for message in chat if message["role"] != "system"])


def select_earlier_turns[Q: Query](records: Sequence[Q], prompt: Chat) -> list[Q]:
    """Select the ratings and statements on the turns that ended before the last user message of `prompt`.

    They exist before any response to `prompt`, so they cannot be feedback on one. A follow-up message among
    them is part of `prompt`. Pairs are left out, because pairs of one conversation share their responses.

    Args:
        records: One user's records.
        prompt: A conversation.

    Returns:
        The selected records, in order.
    """
    user_indices = [index for index, message in enumerate(prompt) if message["role"] == "user"]
    if len(user_indices) < 2:
        return []
    earlier_identity = _get_dialogue_identity(prompt[: user_indices[-1]])
    earlier_records: list[Q] = []
    for record in records:
        if isinstance(record, Rating | Statement) and record.prompt:
            identity = _get_dialogue_identity(record.prompt)
            if len(identity) < len(earlier_identity) and earlier_identity[: len(identity)] == identity:
                earlier_records.append(record)
    return earlier_records
