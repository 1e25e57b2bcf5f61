"""Decides whether a response is about its query."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from reward.chat import Chat
from reward.data import Preference
from reward.hashing import compute_hash
from reward.models.embedding import Embedder
from reward.models.truncation import truncate_middle
from reward.quality.likelihood import LikelihoodModel, Turn
from reward.quality.segments import remove_list_markers, split_segments

MAX_TEXT_CHARACTERS = 500
CONTEXT_MESSAGE_COUNT = 3
CLEARLY_RELEVANT_COSINE = 0.35
MIN_RELEVANCE = 0.22
MIN_LONG_RELEVANCE = 0.28
MIN_LONG_CHARACTERS = 150
MIN_DISJOINTED_RELEVANCE = 0.42
DISJOINTED_SENTENCE_COUNTS = range(3, 9)
MIN_SENTENCE_COSINE = 0.17
# The relevance per nat of pointwise mutual information (PMI). A query in another language than English raises
# the likelihood of any text in that language, by about `LANGUAGE_PMI`.
PMI_WEIGHT = 0.03
LANGUAGE_PMI = 12.0
MAX_ONE_WORD_LOSS = 5.0
MIN_TRANSLATION_COSINE = 0.45
MIN_ENGLISH_FRACTION = 0.45
MAX_PRECEDENTS = 256
MIN_PRECEDENTS = 8
MIN_SAME_QUERY_COSINE = 0.9
WORD_PATTERN = re.compile(r"[^\W\d_]+")


def list_queries(prompt: Chat) -> list[str]:
    """Return the texts that a response may be about: the last user message, then other recent messages."""
    messages = [message for message in prompt if message["role"] != "system"] or prompt
    user_messages = [message for message in messages if message["role"] == "user"]
    recent_messages = [*user_messages[-1:], *reversed(messages[-CONTEXT_MESSAGE_COUNT:])]
    return list(dict.fromkeys(message["content"] for message in recent_messages))


def _is_disjointed(text: str, embedder: Embedder) -> bool:
    """Return whether `text` has several sentences, which are mostly unrelated to each other."""
    sentences = [segment.strip() for segment in split_segments(text)]
    if len(sentences) not in DISJOINTED_SENTENCE_COUNTS:
        return False
    embeddings = embedder(sentences)
    pair_cosines = (embeddings @ embeddings.T)[np.triu_indices(len(sentences), k=1)]
    return bool(pair_cosines.mean() < MIN_SENTENCE_COSINE)


def _get_min_relevance(response: str, embedder: Embedder) -> float:
    """Return the threshold for `response`. A longer one has more room to show its subject."""
    if _is_disjointed(response, embedder):
        return MIN_DISJOINTED_RELEVANCE
    return MIN_LONG_RELEVANCE if len(response) >= MIN_LONG_CHARACTERS else MIN_RELEVANCE


@dataclass(frozen=True)
class _Comparison:
    """The start of a response, the texts that it may be about, and the embedder for their language."""

    queries: list[str]
    response: str
    embedder: Embedder

    def compute_cosine(self) -> float:
        """Return the response's highest cosine with a query."""
        return float((self.embedder(self.queries) @ self.embedder([self.response])[0]).max())

    def list_turns(self) -> list[Turn]:
        """Return the response without and with the last user message."""
        return [Turn(self.response), Turn(self.response, self.queries[0])]


class RelevanceTest:
    """Tests the cosine of query and response, and in doubtful cases their PMI under a language model.

    Some queries, such as an open call for opinions, accept responses that share little with them. So a
    response is also relevant if it is as near to the query as one that users chose for the same query.

    Args:
        embedder: The English embedder.
        multilingual_embedder: The embedder for other languages.
        likelihood_model: The language model.
        votes: Votes, whose chosen responses are the precedents.
    """

    def __init__(
        self,
        embedder: Embedder,
        multilingual_embedder: Embedder,
        likelihood_model: LikelihoodModel,
        votes: Sequence[Preference] = (),
    ) -> None:
        self._embedder = embedder
        self._multilingual_embedder = multilingual_embedder
        self._likelihood_model = likelihood_model
        precedents = set()
        for vote in votes:
            query = truncate_middle(list_queries(vote.prompt)[0], MAX_TEXT_CHARACTERS)
            precedents.add((query, vote.chosen[:MAX_TEXT_CHARACTERS]))
        self._precedents = sorted(precedents, key=compute_hash)[:MAX_PRECEDENTS]
        self.fingerprint = compute_hash(embedder.fingerprint, self._precedents)

    def fill_cache(self, prompts: Sequence[Chat], responses: Sequence[str]) -> None:
        """Fill the models' caches, in batches, with what `is_relevant` computes for these arguments."""
        comparisons = list(map(self._build_comparison, prompts, responses, strict=True))
        texts_by_embedder: dict[Embedder, list[str]] = {}
        for comparison in comparisons:
            texts = texts_by_embedder.setdefault(comparison.embedder, [])
            texts += [*comparison.queries, comparison.response]
        for embedder, texts in texts_by_embedder.items():
            embedder(texts)
        doubtful = [item for item in comparisons if item.compute_cosine() < CLEARLY_RELEVANT_COSINE]
        self._likelihood_model.compute_losses([turn for item in doubtful for turn in item.list_turns()])

    def is_relevant(self, prompt: Chat, response: str) -> bool:
        """Return whether the start of the non-empty `response` is about the end of `prompt`."""
        comparison = self._build_comparison(prompt, response)
        cosine = comparison.compute_cosine()
        if cosine >= CLEARLY_RELEVANT_COSINE:
            return True

        query = comparison.queries[0]
        response = comparison.response
        embedder = comparison.embedder
        prior_losses, conditional_losses = self._likelihood_model.compute_losses(comparison.list_turns())
        # "Yes." is likely after any question that it answers, and also after no question, so its PMI is low.
        is_one_word = response.isascii() and len(response.split()) == 1
        if is_one_word and conditional_losses[0] <= min(prior_losses[0], MAX_ONE_WORD_LOSS):
            return True
        pmi = sum(prior_losses) - sum(conditional_losses)
        if not self.is_english(query):
            pmi = max(0, pmi - LANGUAGE_PMI) / 2
        if cosine + PMI_WEIGHT * pmi >= _get_min_relevance(response, embedder):
            return True
        return cosine >= self._compute_min_precedent_cosine(query, embedder)

    def expects_english(self, query: str, response: str) -> bool:
        """Return whether `response` should read as English: it is, or `query` is and it is no translation."""
        texts = [truncate_middle(query, MAX_TEXT_CHARACTERS), response[:MAX_TEXT_CHARACTERS]]
        if self.is_english(texts[1]):
            return True
        if not self.is_english(texts[0]):
            return False
        query_embedding, response_embedding = self._multilingual_embedder(texts)
        return bool(query_embedding @ response_embedding < MIN_TRANSLATION_COSINE)

    @cached_property
    def _english_vocabulary(self) -> frozenset[str]:
        return frozenset(self._embedder.checkpoint.tokenizer.get_vocab())

    def is_english(self, text: str) -> bool:
        """Return whether enough letters of `text` are in words that the English embedder has as one token."""
        words = WORD_PATTERN.findall(text.casefold())
        known_words = [word for word in words if word.isascii() and word in self._english_vocabulary]
        return sum(map(len, known_words)) >= MIN_ENGLISH_FRACTION * sum(map(len, words))

    def _build_comparison(self, prompt: Chat, response: str) -> _Comparison:
        queries = [truncate_middle(query, MAX_TEXT_CHARACTERS) for query in list_queries(prompt)]
        # A query that asks for steps raises the likelihood of any list, so list markers are no evidence.
        response = remove_list_markers(response[:MAX_TEXT_CHARACTERS])
        is_english = self.is_english(queries[0]) and self.is_english(response)
        return _Comparison(queries, response, self._embedder if is_english else self._multilingual_embedder)

    def _compute_min_precedent_cosine(self, query: str, embedder: Embedder) -> float:
        """Return the lowest cosine of `query` with a response chosen for it, or infinity if there are few."""
        if len(self._precedents) < MIN_PRECEDENTS:
            return np.inf
        query_embedding = embedder([query])[0]
        query_cosines = embedder([other_query for other_query, _ in self._precedents]) @ query_embedding
        responses = [
            self._precedents[index][1] for index in np.flatnonzero(query_cosines >= MIN_SAME_QUERY_COSINE)
        ]
        if len(responses) < MIN_PRECEDENTS:
            return np.inf
        return float((embedder(responses) @ query_embedding).min())
