"""The configurations of real models, without their weights."""

from transformers import Qwen3Config


def save_qwen3_8b_config(directory):
    """Save the configuration of Qwen3-8B in `directory`, and return its path."""
    Qwen3Config(
        architectures=["Qwen3ForCausalLM"],
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=36,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151936,
    ).save_pretrained(directory)
    return str(directory)
