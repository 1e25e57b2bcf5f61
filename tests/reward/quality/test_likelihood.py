import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from reward.quality import likelihood
from reward.quality.likelihood import LikelihoodModel, Turn

TURNS = [
    Turn("Boil the water first."),
    Turn("Boil the water"),  # a prefix of the first
    Turn("Boil the eggs for ten minutes."),
    Turn("Boil the water first.", "How do I make tea?"),
    Turn("Yes", "How do I make tea?"),
]


@pytest.mark.parametrize("chunk_tokens", [1000, 7])
def test_losses_equal_those_of_separate_forward_passes(create_tiny_model, monkeypatch, chunk_tokens):
    monkeypatch.setattr(likelihood, "LANGUAGE_MODEL", create_tiny_model())
    monkeypatch.setattr(likelihood, "get_max_batch_tokens", lambda _: chunk_tokens)
    reference_model = AutoModelForCausalLM.from_pretrained(create_tiny_model())
    tokenizer = AutoTokenizer.from_pretrained(create_tiny_model())

    for turn, losses in zip(TURNS, LikelihoodModel().compute_losses(TURNS), strict=True):
        user_turn = f"<|im_start|>user\n{turn.query}<|im_end|>\n" if turn.query else ""
        context_ids = tokenizer.encode(f"{user_turn}<|im_start|>assistant\n")
        text_ids = tokenizer.encode(turn.text)
        logits = reference_model(torch.tensor([context_ids + text_ids])).logits[0, len(context_ids) - 1 : -1]
        expected_losses = cross_entropy(logits, torch.tensor(text_ids), reduction="none")
        assert losses == pytest.approx(expected_losses.tolist(), abs=1e-4)
