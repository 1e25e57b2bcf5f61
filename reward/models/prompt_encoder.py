"""Rendering and tokenizing prompts so that text which several of them share is processed once.

A judge's prompts consist of sections, each of which ends with a line such as `</response>`. Prompts are split
there. The results equal those of whole prompts, because each boundary is checked and a prompt that fails a
check is processed whole.
"""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from threading import Lock
from typing import NamedTuple

from cachetools import LRUCache

from reward.chat import Chat

# A closing tag on a line of its own. No pre-tokenizer joins its newline with a following letter or "<".
SECTION_END_PATTERN = re.compile(r"\n</[a-z_]{1,32}>\n(?=[A-Za-z<])")
PROBE_HEAD = "PROBE_HEAD\n</probe>\n"
PROBE_TAIL = "PROBE_TAIL"
# The capacity of each cache. It holds the sections of the batch that was measured and is about to run.
MAX_CACHE_CHARACTERS = 1_000_000


class _Section(NamedTuple):
    """A part of a text, preceded by the last line of the previous part as the tokenizer's context."""

    context: str
    text: str


class PromptEncoder:
    """Converts chats to token IDs, and remembers recent sections. It is thread-safe.

    Args:
        render_prompt: Applies the chat template to a chat.
        tokenize_texts: Tokenizes a batch of texts, without adding special tokens.
    """

    def __init__(
        self, render_prompt: Callable[[Chat], str], tokenize_texts: Callable[[list[str]], list[list[int]]]
    ) -> None:
        self._render_prompt = render_prompt
        self._tokenize_texts = tokenize_texts
        self._lock = Lock()
        self._rendered: LRUCache[str, str] = LRUCache(MAX_CACHE_CHARACTERS, len)
        # A value's size is that of its key, which a cache cannot measure.
        self._token_ids: LRUCache[str, tuple[int, list[int]]] = LRUCache(MAX_CACHE_CHARACTERS, lambda v: v[0])

    def encode_chats(self, chats: Sequence[Chat], suffix: str) -> list[list[int]]:
        """Return the token IDs of each chat's rendered text, followed by `suffix`."""
        texts = [self._render_chat(chat) + suffix for chat in chats]
        sections_per_text = [_split_sections(text) for text in texts]
        ids_by_text = self._tokenize_sections(sections_per_text)
        prompts = [_join_sections(sections, ids_by_text) for sections in sections_per_text]

        whole_texts = list(
            dict.fromkeys(text for text, ids in zip(texts, prompts, strict=True) if ids is None)
        )
        ids_by_text = dict(zip(whole_texts, self._tokenize_texts(whole_texts), strict=True))
        return [
            list(ids_by_text[text]) if ids is None else ids for text, ids in zip(texts, prompts, strict=True)
        ]

    def _render_chat(self, chat: Chat) -> str:
        """Render a single user message as two parts: up to the end of its last section, and the rest.

        Each part is rendered beside a probe. If it leaves the text on the probe's side unchanged, then the
        template treats the parts independently.
        """
        if len(chat) != 1 or chat[0].keys() != {"role", "content"} or chat[0]["role"] != "user":
            return self._render_prompt(chat)
        content = chat[0]["content"]
        section_ends = [match.end() for match in SECTION_END_PATTERN.finditer(content)]
        if not section_ends:
            return self._render_prompt(chat)

        start, separator, end = self._render_message(PROBE_HEAD + PROBE_TAIL).partition(
            PROBE_HEAD + PROBE_TAIL
        )
        head_text = self._render_message(content[: section_ends[-1]] + PROBE_TAIL)
        tail_text = self._render_message(PROBE_HEAD + content[section_ends[-1] :])
        if separator and head_text.endswith(PROBE_TAIL + end) and tail_text.startswith(start + PROBE_HEAD):
            return head_text.removesuffix(PROBE_TAIL + end) + tail_text.removeprefix(start + PROBE_HEAD)
        return self._render_prompt(chat)

    def _render_message(self, content: str) -> str:
        with self._lock:
            text = self._rendered.get(content)
        if text is None:
            text = self._render_prompt([{"role": "user", "content": content}])
            with self._lock:
                if len(text) <= MAX_CACHE_CHARACTERS:
                    self._rendered[content] = text
        return text

    def _tokenize_sections(self, sections_per_text: list[list[_Section]]) -> dict[str, list[int]]:
        """Return the token IDs of each section with its context, and of each context alone."""
        texts = set()
        for sections in sections_per_text:
            for section in sections:
                texts.update([section.context, section.context + section.text])
        with self._lock:
            ids_by_text = {text: self._token_ids[text][1] for text in texts if text in self._token_ids}
        new_texts = list(texts - ids_by_text.keys())
        ids_by_text.update(zip(new_texts, self._tokenize_texts(new_texts), strict=True))
        with self._lock:
            for text in new_texts:
                if len(text) <= MAX_CACHE_CHARACTERS:
                    self._token_ids[text] = (len(text), ids_by_text[text])
        return ids_by_text


def _split_sections(text: str) -> list[_Section]:
    """Split a text after each closing tag. A text with none has no sections."""
    matches = list(SECTION_END_PATTERN.finditer(text))
    if not matches:
        return []
    contexts = ["", *(match.group() for match in matches)]
    bounds = pairwise([0, *(match.end() for match in matches), len(text)])
    return [
        _Section(context, text[start:stop]) for context, (start, stop) in zip(contexts, bounds, strict=True)
    ]


def _join_sections(sections: list[_Section], ids_by_text: dict[str, list[int]]) -> list[int] | None:
    """Concatenate the sections' token IDs. Return None if there is no section, or a token spans two."""
    token_ids: list[int] = []
    for section in sections:
        context_ids = ids_by_text[section.context]
        section_ids = ids_by_text[section.context + section.text]
        # The token before the boundary must be the same with each side's text as with neither.
        if section_ids[: len(context_ids)] != context_ids or token_ids[-1:] != context_ids[-1:]:
            return None
        token_ids += section_ids[len(context_ids) :]
    return token_ids if sections else None
