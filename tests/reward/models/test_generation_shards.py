from math import ceil

import torch
from hypothesis import given
from hypothesis import strategies as st

from reward.models.generation_shards import compute_gpu_shard_size, get_shard_size
from reward.models.transformers_model import TransformersModel


@given(st.integers(0, 10**6), st.integers(1, 64))
def test_a_gpu_shard_is_within_the_limits_and_no_rank_gets_an_extra_one(request_count, rank_count):
    shard_size = compute_gpu_shard_size(request_count, rank_count)

    assert 96 <= shard_size <= 1024
    assert shard_size * ceil(request_count / (1024 * rank_count)) * rank_count >= request_count


def test_only_a_model_on_a_gpu_gets_large_shards(create_tiny_model, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    model = TransformersModel(create_tiny_model(), device="cpu")
    assert get_shard_size(model, 4000) == 96

    model.checkpoint.device = torch.device("cuda")
    assert get_shard_size(model, 4000) == 500
