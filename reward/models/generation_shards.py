"""The number of generation requests that a model gets in one call, and that are then cached together."""

from math import ceil

from accelerate.utils import get_int_from_env

from reward.models.backends.local import LocalModel
from reward.models.protocol import LanguageModel

MIN_SHARD_SIZE = 96
# A decoding step on a GPU takes about as long for a few sequences as for hundreds, and a call ends with few.
MAX_GPU_SHARD_SIZE = 1024


def get_shard_size(model: LanguageModel, request_count: int) -> int:
    """Return the shard size for `request_count` requests to `model`. It is the same on every rank."""
    is_on_gpu = isinstance(model, LocalModel) and model.checkpoint.device.type == "cuda"
    if not is_on_gpu:
        return MIN_SHARD_SIZE
    return compute_gpu_shard_size(request_count, get_int_from_env(["WORLD_SIZE"], 1))


def compute_gpu_shard_size(request_count: int, rank_count: int) -> int:
    """Return the largest shard size within the limits that gives every rank equally many shards."""
    shards_per_rank = max(1, ceil(request_count / (rank_count * MAX_GPU_SHARD_SIZE)))
    return max(MIN_SHARD_SIZE, ceil(request_count / (rank_count * shards_per_rank)))
