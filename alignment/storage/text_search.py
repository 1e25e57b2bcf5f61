"""A search for one user's ID and sentences, in strings and in files."""

import html
import json
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

# A shorter sentence, such as a greeting, does not identify its author.
MIN_SENTENCE_LENGTH = 16
MAX_SENTENCE_LENGTH = 200
# A shorter ID, or one that is a plain word or number, can occur in any text by chance.
MIN_DISTINCTIVE_ID_LENGTH = 8
SENTENCE_BOUNDARY_PATTERN = re.compile(r"\n|(?<=[.!?])\s|(?<=。)")
# A line of code in a user's text can equal the markup, JSON or YAML of any run.
CODE_PATTERN = re.compile(r'[<>={}]|": |;$|^\w+: \S+$|^(from \S+ )?import ')
CHUNK_BYTES = 2**23
CHUNK_OVERLAP_BYTES = 16 * MAX_SENTENCE_LENGTH  # A character has up to 12 bytes as a JSON escape.


def split_sentences(texts: Iterable[str]) -> set[str]:
    """Return the sentences of `texts` that can identify an author, truncated to `MAX_SENTENCE_LENGTH`."""
    sentences = set()
    for text in texts:
        for segment in SENTENCE_BOUNDARY_PATTERN.split(text):
            # A quotation mark at either end would also match the delimiter of a JSON string.
            sentence = segment.strip().strip('"').strip()
            if len(sentence) >= MIN_SENTENCE_LENGTH and not CODE_PATTERN.search(sentence):
                sentences.add(sentence[:MAX_SENTENCE_LENGTH])
    return sentences


class SubstringIndex:
    """Finds which of many substrings occur in a text, in time that hardly depends on their number.

    Args:
        substrings: The strings to find.
    """

    def __init__(self, substrings: Iterable[str]) -> None:
        self._substrings_by_bigram: dict[tuple[str, str], list[str]] = {}
        self._unindexed_substrings: list[str] = []
        for substring in substrings:
            # The first and the last word may be joined to the surrounding text.
            bigrams = list(pairwise(substring.split()[1:-1]))
            if bigrams:
                longest_bigram = max(bigrams, key=lambda bigram: sum(map(len, bigram)))
                self._substrings_by_bigram.setdefault(longest_bigram, []).append(substring)
            else:
                self._unindexed_substrings.append(substring)

    def find_all(self, text: str) -> set[str]:
        """Return the substrings that occur in `text`."""
        candidates = list(self._unindexed_substrings)
        for bigram in self._substrings_by_bigram.keys() & pairwise(text.split()):
            candidates += self._substrings_by_bigram[bigram]
        return {substring for substring in candidates if substring in text}


def remove_shared_sentences(sentences: set[str], other_texts: Iterable[str]) -> set[str]:
    """Return the sentences that occur in none of `other_texts`."""
    index = SubstringIndex(sentences)
    exclusive_sentences = set(sentences)
    for text in other_texts:
        exclusive_sentences -= index.find_all(text)
    return exclusive_sentences


class UserTextSearch:
    """Detects a user's ID and sentences, also where JSON or HTML has escaped them.

    Args:
        user_id: The user. It is always detected as the value of a `user_id` key.
        sentences: The sentences that only this user wrote.
        other_texts: Texts that may remain. If one contains the ID, it is not searched for elsewhere.
    """

    def __init__(self, user_id: str, sentences: Iterable[str], other_texts: Iterable[str]) -> None:
        substrings = {f'"user_id": "{encoding}"' for encoding in _list_encodings(user_id)}
        for sentence in sentences:
            substrings.update(_list_encodings(sentence))
        self._index = SubstringIndex(substrings)

        alternatives = "|".join(map(re.escape, _list_encodings(user_id)))
        id_pattern = re.compile(rf"(?:{alternatives})(?![\w-])")
        is_searchable = _is_distinctive(user_id) and not any(map(id_pattern.search, other_texts))
        self._id_pattern = id_pattern if is_searchable else None

    def matches_text(self, text: str) -> bool:
        """Return whether `text` contains the ID or one of the sentences."""
        if self._id_pattern and self._id_pattern.search(text):
            return True
        return bool(self._index.find_all(text))

    def matches_file(self, path: Path) -> bool:
        """Return whether the bytes of a file contain the ID or one of the sentences."""
        return any(map(self.matches_text, _read_chunks(path)))


def _is_distinctive(user_id: str) -> bool:
    if len(user_id) < MIN_DISTINCTIVE_ID_LENGTH or user_id.isdigit():
        return False
    return not user_id.isalpha() or len(user_id) >= MIN_SENTENCE_LENGTH


def _list_encodings(text: str) -> set[str]:
    return {text, html.escape(text), json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]}


def _read_chunks(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        overlap = b""
        while chunk := file.read(CHUNK_BYTES):
            yield (overlap + chunk).decode(errors="replace")
            if path.suffix == ".safetensors":  # Only its header is text.
                return
            overlap = chunk[-CHUNK_OVERLAP_BYTES:]
