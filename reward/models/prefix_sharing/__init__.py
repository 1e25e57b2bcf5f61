"""The prefix-sharing engine: forward passes and decoding that compute a shared prefix once.

The engine takes a transformers model and token IDs, and imports no backend. Its entry points are:

- `attention.can_share_prefixes` and `attention.enable_shared_attention`, which prepare a model.
- `compilation.add_compiled_layers`, with a `compilation.CompilationPolicy`, for long runs on a GPU.
- `logprobs.compute_logprobs_with_shared_prefixes`, for next-token log-probabilities.
- `decoding.decode_with_shared_prefixes`, with a `token_sampler.TokenSampler`, for generation.
- `tree_forward.TreeForward`, over a `tree.PrefixTree`, for hidden states and training.

A suffix on a tensor's name lists its dimensions: B batch, H query heads, G key-value heads, T tokens,
Q queries, K keys, D head dimension, P prompts, L prompt length, R rows (completions), V vocabulary.
"""
