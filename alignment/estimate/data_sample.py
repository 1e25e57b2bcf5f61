"""A bounded, deterministic sample of a stream of feedback: whole prompts, and whole users' statements."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from reward.chat import Chat
from reward.data.reactions import DerivedPair, ParsedItem, PendingRating
from reward.data.records import Preference, Query, Rating, Statement

MAX_GROUPS = 256
MAX_GROUP_SIZE = 64
HASHED_CHARACTERS = 128


@dataclass
class PromptGroup:
    """What the data has for one prompt, up to `MAX_GROUP_SIZE` users and records.

    Attributes:
        prompt: The conversation.
        user_ids: The users who sent it.
        voter_ids: Those of them who voted on or rated a response.
        record_count: The number of votes and ratings whose responses are in `responses`.
        responses: The distinct responses, each with the users who voted on or rated it.
    """

    prompt: Chat
    user_ids: set[str | None] = field(default_factory=set)
    voter_ids: set[str | None] = field(default_factory=set)
    record_count: int = 0
    responses: dict[str, set[str | None]] = field(default_factory=dict)

    def add_record(self, record: Query) -> None:
        """Add a record of this prompt."""
        if len(self.user_ids) < MAX_GROUP_SIZE:
            self.user_ids.add(record.user_id)
        if not isinstance(record, Preference | Rating):
            return
        if record.user_id in self.user_ids:
            self.voter_ids.add(record.user_id)
        if self.record_count < MAX_GROUP_SIZE:
            self.record_count += 1
            texts = [record.response] if isinstance(record, Rating) else [record.chosen, record.rejected]
            for text in texts:
                self.responses.setdefault(text, set()).add(record.user_id)


class _SmallestKeys[Value](dict[int, Value]):
    """Keeps the `MAX_GROUPS` entries with the smallest keys, which for hashes is a uniform sample."""

    max_key = 2**32

    def insert(self, key: int, value: Value) -> None:
        """Add an entry whose key is at most `max_key`, and evict the largest key if there are too many."""
        self[key] = value
        if len(self) > MAX_GROUPS:
            del self[max(self)]
            self.max_key = max(self)


class DataSample:
    """The sample. It does not depend on the order of the rows, unless a group exceeds `MAX_GROUP_SIZE`."""

    def __init__(self) -> None:
        self._groups: _SmallestKeys[PromptGroup] = _SmallestKeys()
        self._statements: _SmallestKeys[dict[str, Statement]] = _SmallestKeys()

    @property
    def prompt_groups(self) -> list[PromptGroup]:
        """The sampled prompts."""
        return list(self._groups.values())

    @property
    def statements_by_user(self) -> list[list[Statement]]:
        """The distinct statements of each sampled user, including the users who have none."""
        return [list(statements.values()) for statements in self._statements.values()]

    def sample_items(self, items: Iterable[ParsedItem]) -> Iterator[ParsedItem]:
        """Yield `items` unchanged, and sample them."""
        # The consecutive records of one logged turn share their prompt and their user.
        prompt = user_id = group = statements = None
        for item in items:
            yield item
            record = unwrap_record(item) if isinstance(item, tuple) else item
            if isinstance(record, str):
                continue
            if record.prompt is not prompt:
                prompt = record.prompt
                group = self._select_group(prompt)
            if record.user_id != user_id:
                user_id = record.user_id
                statements = self._select_statements(user_id)
            if group is not None:
                group.add_record(record)
            if statements is not None and isinstance(record, Statement) and len(statements) < MAX_GROUP_SIZE:
                statements[record.text] = record

    def _select_group(self, prompt: Chat) -> PromptGroup | None:
        if not prompt:
            return None
        # The first message can be a system prompt that all share, and the last one a "yes".
        text = prompt[len(prompt) // 2]["content"][:HASHED_CHARACTERS]
        key = _hash_text(text + prompt[-1]["content"][-HASHED_CHARACTERS:])
        if key > self._groups.max_key:
            return None
        if key not in self._groups:
            self._groups.insert(key, PromptGroup(prompt))
        return self._groups.get(key)

    def _select_statements(self, user_id: str | None) -> dict[str, Statement] | None:
        if user_id is None:
            return None
        key = _hash_text(user_id)
        if key > self._statements.max_key:
            return None
        if key not in self._statements:
            self._statements.insert(key, {})
        return self._statements.get(key)


def unwrap_record(item: ParsedItem) -> Query | str:
    """Return the record that an item of the feedback stream holds, or its skip reason."""
    if isinstance(item, PendingRating):
        return item.rating
    if isinstance(item, DerivedPair):
        return item.preference
    return item


def _hash_text(text: str) -> int:
    return zlib.crc32(text.encode("utf-8", "replace"))
