"""Sentence embeddings, for the similarity between queries and between profiles."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from cachetools import LRUCache

from reward.models.checkpoints import Checkpoint, LazyWeights
from reward.models.device import get_kernel_kwargs
from reward.models.token_counter import count_input_tokens
from reward.models.transformers_compat import disable_zero3_init

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

DEFAULT_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_CACHE_SIZE = 20_000
# An embedder reads only the start of a long text, and tokenizing costs 100 bytes per character.
MAX_CHARACTERS = 32_768
# Texts per forward pass. On a CPU, the padding of a larger batch costs more than it gains.
CPU_BATCH_SIZE = 16
ACCELERATOR_BATCH_SIZE = 256


class Embedder(LazyWeights):
    """A sentence-transformers model in float32, with an in-memory cache. The weights load on first use.

    Args:
        name: A Hub model or a model directory.

    Raises:
        InputError: If `name` is not a model.
    """

    def __init__(self, name: str = DEFAULT_EMBEDDING_MODEL) -> None:
        self.checkpoint = Checkpoint(name, torch.float32)
        self.fingerprint = self.checkpoint.fingerprint
        self._cache: LRUCache[bytes, np.ndarray] = LRUCache(MAX_CACHE_SIZE)

    @cached_property
    def model(self) -> SentenceTransformer:
        """The loaded model."""
        from sentence_transformers import SentenceTransformer  # slow to import

        with disable_zero3_init(), torch.random.fork_rng(devices=[]):
            model = SentenceTransformer(
                self.checkpoint.name, device=str(self.checkpoint.device), model_kwargs=get_kernel_kwargs()
            )
        count_input_tokens(model.transformers_model)
        return model.float()

    def is_truncated(self, text: str) -> bool:
        """Return whether the model reads only the start of `text`."""
        token_ids = self.model.tokenizer.encode(text[:MAX_CHARACTERS], verbose=False)
        return len(token_ids) > self.model.max_seq_length

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Embed texts.

        Args:
            texts: At least one text.

        Returns:
            Unit-length embeddings, of shape [texts, embedding_dim].
        """
        keys = [hashlib.sha256(text[:MAX_CHARACTERS].encode(errors="replace")).digest() for text in texts]
        vectors = {key: self._cache[key] for key in keys if key in self._cache}
        uncached = {
            key: text[:MAX_CHARACTERS] for key, text in zip(keys, texts, strict=True) if key not in vectors
        }
        if uncached:
            batch_size = CPU_BATCH_SIZE if self.checkpoint.device.type == "cpu" else ACCELERATOR_BATCH_SIZE
            embeddings = self.model.encode(
                list(uncached.values()),
                batch_size=batch_size,
                normalize_embeddings=True,
                show_progress_bar=False,
            )
            for key, embedding in zip(uncached, embeddings, strict=True):
                vectors[key] = self._cache[key] = embedding.copy()  # a view would keep its whole batch alive
        return np.stack([vectors[key] for key in keys])
