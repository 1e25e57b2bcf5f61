"""The attention kernels of a prefix tree, compared with a dense mask that is built from the sequences."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import flex_attention

from reward.models.prefix_sharing import flex_attention as flex_module
from reward.models.prefix_sharing.attention_kernels import LayerSpec, Locality
from reward.models.prefix_sharing.flex_attention import BLOCK_SIZE, FlexAttention
from reward.models.prefix_sharing.tree import NO_PARENT, PrefixTree
from reward.models.prefix_sharing.tree_attention import BlockAttention, ChunkLayout

SEGMENT_LENGTHS = (1, 5, 70, 200, 450)
LOCALITIES = st.sampled_from([Locality(), Locality(), Locality(window=150), Locality(chunk_size=100)])


@st.composite
def sample_layouts(draw):
    """Sample a chunk of a tree whose sequences consist of up to three segments."""
    segment_ids = st.lists(st.integers(0, len(SEGMENT_LENGTHS) - 1), min_size=1, max_size=3)
    sequences = []
    for ids in draw(st.lists(segment_ids, min_size=1, max_size=4)):
        sequences.append(np.repeat(ids, np.take(SEGMENT_LENGTHS, ids)).tolist())
    tree = PrefixTree.from_sequences(sequences)
    start = int(draw(st.sampled_from([0, 0.3, 0.7])) * len(tree))
    stop = min(len(tree), start + 700)
    key_nodes = np.arange(stop) if draw(st.booleans()) else np.r_[tree.get_path(start), start + 1 : stop]
    return ChunkLayout(tree, np.arange(start, stop)[:: draw(st.sampled_from([1, 1, 7]))], key_nodes)


def build_dense_mask(layout, locality):
    mask = np.zeros((len(layout.tree), len(layout.tree)), dtype=bool)
    for leaf in layout.tree.leaves:
        path = layout.tree.get_path(leaf)
        query_positions, key_positions = np.indices((len(path), len(path)))
        is_attended = key_positions <= query_positions
        if locality.window:
            is_attended &= query_positions - key_positions < locality.window
        if locality.chunk_size:
            is_attended &= query_positions // locality.chunk_size == key_positions // locality.chunk_size
        mask[np.ix_(path, path)] = is_attended
    return torch.from_numpy(mask[np.ix_(layout.query_nodes, layout.key_nodes)])


def sample_attention_problem(layout, locality, head_dim=8):
    torch.manual_seed(0)
    query = torch.randn(4, len(layout.query_nodes), head_dim)
    key, value = torch.randn(2, 2, len(layout.key_nodes), head_dim)
    mask = build_dense_mask(layout, locality)
    expected = F.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)
    return (LayerSpec(0, 0.3, locality, None, None), query, key, value), expected.transpose(0, 1)


def expand_blocks(counts, indices, shape):
    is_listed = torch.zeros(indices.shape[2:], dtype=torch.bool)
    for row, (count, row_indices) in enumerate(zip(counts[0, 0], indices[0, 0], strict=True)):
        is_listed[row, row_indices[:count]] = True
    return is_listed.repeat_interleave(BLOCK_SIZE, 0).repeat_interleave(BLOCK_SIZE, 1)[: shape[0], : shape[1]]


@settings(max_examples=30)
@given(sample_layouts(), LOCALITIES)
@torch.inference_mode()
def test_block_attention_matches_a_dense_mask(layout, locality):
    (spec, query, key, value), expected = sample_attention_problem(layout, locality)
    output = BlockAttention(layout, spec, query, len(key))(spec, query, key, value)
    torch.testing.assert_close(output, expected, atol=1e-5, rtol=0)


@torch.inference_mode()
def test_the_masks_of_a_long_sequence_grow_linearly():
    nodes = np.arange(4000)
    layout = ChunkLayout(PrefixTree.from_sequences([nodes.tolist()]), nodes, nodes)
    attention = BlockAttention(layout, LayerSpec(0, 1.0, Locality(), None, None), torch.empty(1, 4000, 8), 1)
    assert sum(block.bias.numel() for block in attention._blocks) < 4000 * 400


@settings(max_examples=30)
@given(sample_layouts(), LOCALITIES)
def test_the_flex_block_mask_selects_exactly_the_attended_pairs(layout, locality):
    expected = build_dense_mask(layout, locality)
    mask = FlexAttention(layout, locality, torch.device("cpu")).block_mask
    is_partial = expand_blocks(mask.kv_num_blocks, mask.kv_indices, expected.shape)
    is_full = expand_blocks(mask.full_kv_num_blocks, mask.full_kv_indices, expected.shape)
    is_selected = mask.mask_mod(0, 0, torch.arange(len(expected))[:, None], torch.arange(expected.shape[1]))

    assert not (is_partial & is_full).any()
    assert torch.equal(is_full | (is_partial & is_selected), expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@torch.inference_mode()
def test_flex_attention_matches_a_dense_mask(monkeypatch):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu":  # Compiling for a CPU takes a minute.
        monkeypatch.setattr(flex_module, "get_flex_kernel", lambda: flex_attention)
    tree = PrefixTree.from_sequences([[0] * 300 + [index] * 50 for index in range(1, 5)])
    layout = ChunkLayout(tree, np.arange(200, len(tree)), np.arange(len(tree)))
    (spec, *tensors), expected = sample_attention_problem(layout, Locality(), head_dim=64)

    output = FlexAttention(layout, Locality(), device)(spec, *(tensor.to(device) for tensor in tensors))
    torch.testing.assert_close(output.cpu(), expected, atol=1e-4, rtol=0)


@given(sample_layouts())
def test_a_parent_precedes_its_node_on_every_path(layout):
    tree = layout.tree
    for leaf in tree.leaves:
        path = tree.get_path(leaf)
        assert tree.parents[path].tolist() == [NO_PARENT, *path[:-1]]
