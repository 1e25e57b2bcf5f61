"""Trains a two-layer NLI model in seconds, to judge the three criteria of the `small_catalog` fixture.

It separates the sample data's three styles as the default judge does, for tests of the commands around it.
"""

import random

import torch
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

from alignment import sample
from reward.data import load_preferences

TOKENIZER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MARKERS_BY_CRITERION = {
    "The response lists several numbered points.": "2.",
    "The response asks the user a follow-up question.": "?",
    "The response is enthusiastic.": "!",
}
STEP_COUNT = 400
BATCH_SIZE = 16


def train_small_judge(directory):
    """Save the trained model and its tokenizer in `directory`."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    responses = [text for vote in load_preferences(sample.VOTES) for text in (vote.chosen, vote.rejected)]
    pairs = [(response, criterion) for response in responses for criterion in MARKERS_BY_CRITERION]
    encoding = tokenizer(*map(list, zip(*pairs, strict=True)), padding=True, return_tensors="pt")
    labels = torch.tensor([int(MARKERS_BY_CRITERION[criterion] in response) for response, criterion in pairs])
    config = BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.1,
        id2label={0: "not_entailment", 1: "entailment"},
    )
    torch.manual_seed(0)
    generator = random.Random(0)
    model = BertForSequenceClassification(config).eval()  # without dropout
    model.bert.embeddings.position_embeddings.weight.data.zero_()
    model.bert.embeddings.position_embeddings.requires_grad_(False)  # so that it cannot memorize positions
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002, fused=True)
    for _ in range(STEP_COUNT):
        indices = generator.sample(range(len(pairs)), BATCH_SIZE)
        logits = model(**{name: values[indices] for name, values in encoding.items()}).logits
        torch.nn.functional.cross_entropy(logits, labels[indices], label_smoothing=0.02).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
