"""A faster forward pass of DeBERTa v3 classifiers, such as the CPU preset's judge.

- Sequences are concatenated, not padded. Attention runs on each alone, so it is the same in any batch.
- The position embeddings are projected once. A position score depends only on the offset between two tokens,
  so a single product with the offsets that occur contains every score, along its diagonals.
- The last layer computes only the first token of each sequence, which is all that the classifier reads.

Shape suffixes: H heads, T tokens, D head dimension, C hidden size.
"""

from collections.abc import Sequence
from itertools import accumulate, chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

SCORE_TERM_COUNT = 3  # content to content, content to position, and position to content


def is_deberta_v3(config: PreTrainedConfig) -> bool:
    """Return whether `PackedDeberta` reproduces the outputs of the classifier that `config` describes."""
    if config.model_type != "deberta-v2" or not getattr(config, "share_att_key", False):
        return False
    if config.position_biased_input or config.type_vocab_size or getattr(config, "conv_kernel_size", 0):
        return False
    return config.relative_attention and set(config.pos_att_type or ()) == {"c2p", "p2c"}


class PackedDeberta(nn.Module):
    """A frozen DeBERTa v3 sequence classifier, for inference on a CPU.

    Args:
        model: A classifier for which `is_deberta_v3` is true. Its modules are shared.

    Attributes:
        layers: The encoder's layers.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        encoder = model.base_model.encoder
        self.embeddings = model.base_model.embeddings
        max_length = model.config.max_position_embeddings
        position_embeddings = _get_embeddings_by_offset(encoder, max_length)
        self.layers = nn.ModuleList(_PackedLayer(layer, *position_embeddings) for layer in encoder.layer)
        self.pooler = model.pooler
        self.classifier = model.classifier

    def forward(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """Return the logits, of shape [sequences, classes], of sequences of token IDs."""
        lengths = [len(sequence) for sequence in sequences]
        input_ids_T = torch.tensor(list(chain.from_iterable(sequences)))
        hidden_TC = self.embeddings(input_ids_T[:, None])[:, 0]
        for layer in self.layers:
            hidden_TC = layer(hidden_TC, lengths, first_tokens_only=layer is self.layers[-1])
        return self.classifier(self.pooler(hidden_TC[:, None]))


class _PackedLayer(nn.Module):
    """An encoder layer whose query, key and value projections are a single linear layer."""

    def __init__(self, layer: nn.Module, position_embeddings: Tensor, embedding_indices: Tensor) -> None:
        super().__init__()
        attention = layer.get_submodule("attention.self")
        self.attention_output = layer.get_submodule("attention.output")
        self.intermediate = layer.get_submodule("intermediate")
        self.output = layer.get_submodule("output")

        projections = [attention.get_submodule(f"{name}_proj") for name in ("query", "key", "value")]
        weight = torch.cat([projection.get_parameter("weight") for projection in projections])
        bias = torch.cat([projection.get_parameter("bias") for projection in projections])
        self.qkv_proj = nn.Linear(weight.shape[1], len(weight), device="meta")
        self.qkv_proj.load_state_dict({"weight": weight, "bias": bias}, assign=True)
        self.qkv_proj.requires_grad_(False)

        self._head_dim: int = vars(attention)["attention_head_size"]
        self._scale = (self._head_dim * SCORE_TERM_COUNT) ** -0.5
        queries, keys = [self._split_heads(projection(position_embeddings)) for projection in projections[:2]]
        self._offset_queries = queries[:, embedding_indices] * self._scale
        self._offset_keys = keys[:, embedding_indices.flip(0)] * self._scale

    def forward(self, hidden_TC: Tensor, lengths: list[int], first_tokens_only: bool) -> Tensor:
        contexts = []
        for projections in self.qkv_proj(hidden_TC).split(lengths):
            query_HTD, key_HTD, value_HTD = self._split_heads(projections).chunk(3)
            if first_tokens_only:
                query_HTD = query_HTD[:, :1]
            bias = self._compute_position_bias(query_HTD, key_HTD)
            context = F.scaled_dot_product_attention(
                query_HTD[None], key_HTD[None], value_HTD[None], bias[None], scale=self._scale
            )
            contexts.append(context[0].transpose(0, 1).flatten(1))
        if first_tokens_only:
            hidden_TC = hidden_TC[list(accumulate(lengths[:-1], initial=0))]

        hidden_TC = self.attention_output(torch.cat(contexts), hidden_TC)
        return self.output(self.intermediate(hidden_TC), hidden_TC)

    def _split_heads(self, states: Tensor) -> Tensor:
        return states.unflatten(1, (-1, self._head_dim)).transpose(0, 1)

    def _compute_position_bias(self, query_HTD: Tensor, key_HTD: Tensor) -> Tensor:
        """Sum the content-to-position and position-to-content scores. The queries start at token 0."""
        query_count = query_HTD.shape[1]
        key_count = key_HTD.shape[1]
        center = self._offset_keys.shape[1] // 2  # the index of the offset 0
        offset_keys = self._offset_keys[:, center - query_count + 1 : center + key_count]
        offset_queries = self._offset_queries[:, center - key_count + 1 : center + query_count]
        content_to_position = _view_diagonals(query_HTD @ offset_keys.mT)
        position_to_content = _view_diagonals(key_HTD @ offset_queries.mT)
        return content_to_position + position_to_content.mT


def _get_embeddings_by_offset(encoder: PreTrainedModel, max_length: int) -> tuple[Tensor, Tensor]:
    """Return the relative position embeddings, and the index of each offset's, in ascending order."""
    embeddings = encoder.get_rel_embedding()
    buckets = torch.arange(1 - max_length, max_length)
    if encoder.position_buckets > 0:
        buckets = make_log_bucket_position(buckets, encoder.position_buckets, encoder.max_relative_positions)
    return embeddings, (buckets.long() + len(embeddings) // 2).clamp(0, len(embeddings) - 1)


def _view_diagonals(scores: Tensor) -> Tensor:
    """Return a [H, R, S] view of a [H, R, R + S - 1] tensor, whose [i, j] is [i, j - i + R - 1]."""
    head_count, row_count, offset_count = scores.shape
    shape = (head_count, row_count, offset_count - row_count + 1)
    strides = (row_count * offset_count, offset_count - 1, 1)
    return scores.contiguous().as_strided(shape, strides, storage_offset=row_count - 1)
