"""Token losses under a small language model, which measure coherence and dependence on the query."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from cachetools import LRUCache
from transformers import AutoModelForCausalLM, PreTrainedModel

from reward.hashing import compute_hash
from reward.models.batching import get_max_batch_tokens
from reward.models.checkpoints import Checkpoint, LazyWeights
from reward.models.prefix_sharing.attention import enable_shared_attention
from reward.models.prefix_sharing.tree import PrefixTree
from reward.models.prefix_sharing.tree_forward import TreeForward

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USER_TURN_START = "<|im_start|>user\n"
USER_TURN_END = "<|im_end|>\n"
ASSISTANT_TURN_START = "<|im_start|>assistant\n"
WINDOW_TOKENS = 32
MAX_QUERY_TOKENS = 48
MAX_CHARACTERS_PER_TOKEN = 16
MAX_LOGIT_ROWS = 256  # bounds the memory of the logits
MAX_CACHE_SIZE = 20_000


@dataclass(frozen=True)
class Turn:
    """An assistant turn, and the user turn before it.

    Attributes:
        text: The assistant turn. It must not be empty.
        query: The user turn, or "" for none. Only both ends of a long query are read.
    """

    text: str
    query: str = ""


@dataclass(frozen=True)
class _EncodedTurn:
    token_ids: list[int]
    text_start: int


class LikelihoodModel(LazyWeights):
    """Computes the loss of the first `WINDOW_TOKENS` tokens of a text. The weights load on first use."""

    def __init__(self) -> None:
        self.checkpoint = Checkpoint(LANGUAGE_MODEL, torch.float32)
        self._cache: LRUCache[str, list[float]] = LRUCache(MAX_CACHE_SIZE)

    @cached_property
    def model(self) -> PreTrainedModel:
        """The loaded model."""
        model = self.checkpoint.load(AutoModelForCausalLM)
        enable_shared_attention(model)
        return model

    def compute_losses(self, turns: Sequence[Turn]) -> list[list[float]]:
        """Compute the negative log-likelihood of each token of each turn. Shared prefixes run once.

        Returns:
            For each turn, one loss in nats per token, for at most `WINDOW_TOKENS` tokens.
        """
        keys = [compute_hash(turn.query, turn.text) for turn in turns]
        losses_by_key = {key: self._cache[key] for key in keys if key in self._cache}
        uncached = {key: turn for key, turn in zip(keys, turns, strict=True) if key not in losses_by_key}
        if uncached:
            turn_losses = self._run_model([self._encode_turn(turn) for turn in uncached.values()])
            for key, losses in zip(uncached, turn_losses, strict=True):
                losses_by_key[key] = self._cache[key] = losses
        return [losses_by_key[key] for key in keys]

    def _encode_turn(self, turn: Turn) -> _EncodedTurn:
        text_ids = self._encode_text(turn.text[: WINDOW_TOKENS * MAX_CHARACTERS_PER_TOKEN])[:WINDOW_TOKENS]
        context_ids = self._encode_context(turn.query)
        return _EncodedTurn(context_ids + text_ids, len(context_ids))

    def _encode_text(self, text: str) -> list[int]:
        return self.checkpoint.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def _encode_context(self, query: str) -> list[int]:
        encode_markup = self.checkpoint.tokenizer.encode
        if not query:
            return encode_markup(ASSISTANT_TURN_START)
        query_ids = self._encode_text(query)
        if len(query_ids) > MAX_QUERY_TOKENS:
            query_ids = query_ids[: MAX_QUERY_TOKENS // 2] + query_ids[-MAX_QUERY_TOKENS // 2 :]
        return (
            encode_markup(USER_TURN_START) + query_ids + encode_markup(USER_TURN_END + ASSISTANT_TURN_START)
        )

    def _run_model(self, turns: Sequence[_EncodedTurn]) -> list[list[float]]:
        model = self.model  # load the weights outside inference mode
        tree = PrefixTree.from_sequences([turn.token_ids[:-1] for turn in turns])
        predicting_nodes = []
        labels_N = []
        for turn, leaf in zip(turns, tree.leaves, strict=True):
            predicting_nodes.append(tree.get_path(leaf)[turn.text_start - 1 :])
            labels_N += turn.token_ids[turn.text_start :]
        distinct_nodes, row_indices_N = np.unique(np.concatenate(predicting_nodes), return_inverse=True)

        chunks = TreeForward(model, tree).iterate_chunks(get_max_batch_tokens(model.device.type))
        with torch.inference_mode():
            hidden_states = torch.cat([run_chunk() for _, _, run_chunk in chunks])[distinct_nodes.tolist()]
            log_sums = [model.lm_head(rows).logsumexp(1) for rows in hidden_states.split(MAX_LOGIT_ROWS)]
            label_logits_N = torch.linalg.vecdot(hidden_states[row_indices_N], model.lm_head.weight[labels_N])
            losses_N = torch.cat(log_sums)[row_indices_N] - label_logits_N
        return [losses.tolist() for losses in losses_N.cpu().split(list(map(len, predicting_nodes)))]
