"""Every use of transformers' private API. None of these has a public equivalent."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.integrations import deepspeed
from transformers.utils import cached_file


@contextmanager
def disable_zero3_init() -> Iterator[None]:
    """Load unpartitioned models inside this context.

    Under DeepSpeed ZeRO-3, transformers partitions every model that the process loads across the ranks. It
    has public functions that set and unset its global DeepSpeed configuration, but none that returns it.
    """
    config_reference = deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = config_reference


def get_attention_implementation(config: PreTrainedConfig) -> str | None:
    """Return the name of the attention implementation that a model's `config` selects, such as "sdpa"."""
    return config._attn_implementation


def download_optional_file(repo_id: str, filename: str, revision: str | None) -> Path | None:
    """Download a file that a Hub repository may not have, or find it in the local cache.

    By default, `cached_file` raises the same `OSError` for a missing file as for a missing repository.

    Args:
        repo_id: The name of a model on the Hub.
        filename: The path of the file in the repository.
        revision: A branch, tag or commit. None is the default branch.

    Returns:
        The local path, or None if the repository has no such file. Offline, None if the file is not cached.

    Raises:
        OSError: If the repository or the revision does not exist or is not accessible.
    """
    path = cached_file(repo_id, filename, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


def get_delta_rule(is_single_token: bool) -> Callable[..., tuple[Tensor, Tensor]]:
    """Return Qwen3.5's gated delta rule. It uses flash-linear-attention's kernels if they are installed."""
    from transformers.models.qwen3_5 import modeling_qwen3_5  # slow to import

    if is_single_token:
        return modeling_qwen3_5.torch_recurrent_gated_delta_rule
    return modeling_qwen3_5.torch_chunk_gated_delta_rule
