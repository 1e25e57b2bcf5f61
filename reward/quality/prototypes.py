"""Classifies sentences in any language by their nearest prototypes in `prototypes.yaml`."""

import re
from collections.abc import Sequence
from enum import StrEnum
from functools import cached_property
from pathlib import Path

import numpy as np

from reward.data.documents import read_document
from reward.hashing import compute_hash
from reward.models.embedding import Embedder

MULTILINGUAL_EMBEDDING_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PROTOTYPES_PATH = Path(__file__).with_name("prototypes.yaml")
MAX_SENTENCE_CHARACTERS = 160
MIN_PROTOTYPE_COSINE = 0.6
MIN_RELATED_COSINE = 0.45
MIN_SMALL_TALK_COSINE = 0.7
MAX_SMALL_TALK_CHARACTERS = 80
MIN_REVIEW_COSINE = 0.45
WORD_PATTERN = re.compile(r"\w{3,}")
STEM_LENGTH = 4


class SegmentKind(StrEnum):
    """What a segment of a response is."""

    CONTENT = "content"
    COURTESY = "courtesy"
    FILLER = "filler"
    SELF_PRAISE = "self_praise"
    REFUSAL = "refusal"
    OBJECTION = "objection"
    VERDICT = "verdict"
    DIGRESSION = "digression"
    ECHO = "echo"
    REPETITION = "repetition"


class PrototypeClassifier:
    """A nearest-neighbor classifier on multilingual sentence embeddings. The weights load on first use."""

    def __init__(self) -> None:
        self.embedder = Embedder(MULTILINGUAL_EMBEDDING_MODEL)
        prototypes = read_document(PROTOTYPES_PATH, dict[str, dict[str, list[str]]])
        self._query_prototypes = prototypes["query"]
        self._sentences: list[str] = []
        self._kinds: list[SegmentKind] = []
        for kind, sentences in prototypes["response"].items():
            self._sentences.extend(sentences)
            self._kinds.extend(SegmentKind(kind) for _ in sentences)
        self._prototype_stems = _collect_stems(" ".join(self._sentences))
        self.fingerprint = compute_hash(self.embedder.fingerprint, prototypes)

    @cached_property
    def _prototype_embeddings(self) -> np.ndarray:
        return self.embedder(self._sentences)

    def fill_cache(self, sentences: Sequence[str]) -> None:
        """Embed `sentences` in batches, so that the other methods find them in the embedder's cache."""
        if sentences:
            self.embed_sentences(sentences)

    def classify_sentences(self, sentences: Sequence[str], query: str) -> list[SegmentKind]:
        """Return the kind of each sentence of a response. A sentence that relates to `query` is content."""
        if not sentences:
            return []
        embeddings = self.embed_sentences(sentences)
        query_cosines = embeddings @ self.embed_sentences([query])[0]
        prototype_cosines = embeddings @ self._prototype_embeddings.T
        kinds = []
        for cosines, query_cosine in zip(prototype_cosines, query_cosines, strict=True):
            is_stock = cosines.max() >= MIN_PROTOTYPE_COSINE and query_cosine < MIN_RELATED_COSINE
            kinds.append(self._kinds[cosines.argmax()] if is_stock else SegmentKind.CONTENT)
        return kinds

    def find_nearest_kind(self, sentence: str) -> tuple[SegmentKind, float]:
        """Return the kind of the prototype that is nearest to `sentence`, and their cosine."""
        cosines = self._prototype_embeddings @ self.embed_sentences([sentence])[0]
        return self._kinds[cosines.argmax()], float(cosines.max())

    def remove_topic(self, sentence: str, query: str) -> str:
        """Remove the words of `query` that no prototype has, since a topic dominates an embedding."""
        topic_prefixes = []
        for word in WORD_PATTERN.findall(query.casefold()):
            if _get_stem(word) not in self._prototype_stems:
                # Inflection can change a word's last letter, as in "make" and "making".
                topic_prefixes.append(_get_stem(word[:-1]) if len(word) >= STEM_LENGTH else word)

        def remove_topic_word(match: re.Match[str]) -> str:
            return "" if match[0].casefold().startswith(tuple(topic_prefixes)) else match[0]

        return WORD_PATTERN.sub(remove_topic_word, sentence)

    def compute_query_cosine(self, query: str, kind: str, neighbor_count: int = 1) -> float:
        """Return the mean cosine of `query` with its `neighbor_count` nearest query prototypes of `kind`."""
        cosines = self.embedder(self._query_prototypes[kind]) @ self.embed_sentences([query])[0]
        return float(np.sort(cosines)[-neighbor_count:].mean())

    def adds_no_word(self, sentence: str, query: str) -> bool:
        """Return whether `sentence` has no digit, and only words of `query` and of the prototypes."""
        new_stems = _collect_stems(self.remove_topic(sentence, query)) - self._prototype_stems
        return not new_stems and not any(map(str.isdigit, sentence))

    def is_review_request(self, query: str) -> bool:
        """Return whether `query` asks to assess an answer, so the response may speak of "this answer"."""
        return self.compute_query_cosine(query, "review") >= MIN_REVIEW_COSINE

    def is_small_talk(self, query: str) -> bool:
        """Return whether `query` is a greeting or thanks, which courtesy alone answers."""
        is_short = len(query) <= MAX_SMALL_TALK_CHARACTERS
        return is_short and self.compute_query_cosine(query, "small_talk") >= MIN_SMALL_TALK_COSINE

    def embed_sentences(self, sentences: Sequence[str]) -> np.ndarray:
        """Embed the first `MAX_SENTENCE_CHARACTERS` characters of each sentence."""
        return self.embedder([sentence.strip()[:MAX_SENTENCE_CHARACTERS] for sentence in sentences])


def _get_stem(word: str) -> str:
    return word.casefold()[:STEM_LENGTH]


def _collect_stems(text: str) -> set[str]:
    return {_get_stem(word) for word in WORD_PATTERN.findall(text)}
