import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from reward.models.deberta import PackedDeberta, is_deberta_v3

DEBERTA_V3_CONFIG = {
    "relative_attention": True,
    "share_att_key": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 16,
    "max_relative_positions": 64,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
    "vocab_size": 50,
    "hidden_size": 32,
    "pooler_hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}


@pytest.mark.parametrize("overrides", [{}, {"position_buckets": -1}], ids=str)
def test_logits_match_transformers(overrides):
    torch.manual_seed(0)
    config = AutoConfig.for_model("deberta-v2", **(DEBERTA_V3_CONFIG | overrides))
    model = AutoModelForSequenceClassification.from_config(config).eval().requires_grad_(False)
    sequences = [torch.randint(config.vocab_size, (length,)) for length in (7, 1, 100, 2, 512, 40)]
    expected = torch.cat([model(sequence[None]).logits for sequence in sequences])

    assert is_deberta_v3(config)
    logits = PackedDeberta(model)([sequence.tolist() for sequence in sequences])
    assert torch.allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        {"pos_att_type": ["c2p"]},
        {"share_att_key": False},
        {"position_biased_input": True},
        {"type_vocab_size": 2},
        {"conv_kernel_size": 3},
    ],
    ids=str,
)
def test_other_deberta_variants_are_excluded(overrides):
    assert not is_deberta_v3(AutoConfig.for_model("deberta-v2", **(DEBERTA_V3_CONFIG | overrides)))
