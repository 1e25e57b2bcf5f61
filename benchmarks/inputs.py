"""The inputs of the benchmarks that run a model: flags, sampled texts and models with random weights."""

import argparse
import random
import tempfile
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerBase,
)

from alignment import sample
from alignment.run.runtime import configure_process
from reward.checklist.writers.catalog import DEFAULT_CATALOG, CatalogEntry
from reward.data import load_preferences
from reward.data.documents import read_document
from reward.models.device import get_default_device
from reward.models.transformers_model import TransformersModel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIN_TOKENS_PER_RESPONSE = 8  # assumed when choosing how many responses to concatenate


class TextSampler:
    """Samples benchmark texts from real votes.

    Args:
        data: The votes: a file or a dataset name.
        tokenizer: Measures the length of the texts.
        seed: The seed of `rng`.
    """

    def __init__(self, data: str, tokenizer: PreTrainedTokenizerBase, seed: int) -> None:
        self.votes = load_preferences(data)
        self.tokenizer = tokenizer
        self.rng = random.Random(seed)
        entries = read_document(DEFAULT_CATALOG, list[CatalogEntry])
        self.criteria = [entry.criterion for entry in entries]
        self.criteria.extend(f"The response offers {entry.trait}." for entry in entries)

    def sample_query(self) -> str:
        """Return the last message of a random vote's prompt."""
        return self.rng.choice(self.votes).prompt[-1]["content"]

    def sample_criteria(self, count: int) -> list[str]:
        """Return `count` distinct criteria."""
        return self.rng.sample(self.criteria, count)

    def sample_text(self, token_count: int) -> str:
        """Return a text of `token_count` tokens. It starts with a random number, so that no cache has it."""
        votes = self.rng.choices(self.votes, k=token_count // MIN_TOKENS_PER_RESPONSE + 1)
        responses = " ".join(vote.chosen for vote in votes)
        text = f"{self.rng.randrange(10**4)} {responses}"
        token_ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return str(self.tokenizer.decode(token_ids[:token_count]))


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the shared flags, and with `description` as its help text."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help="runs on the default device; CUDA_VISIBLE_DEVICES selects a GPU",
    )
    parser.add_argument(
        "--shape", help="a config.json: time random weights of that architecture, with --model's tokenizer"
    )
    parser.add_argument("--dtype", default="auto", help="the dtype of every implementation")
    parser.add_argument(
        "--compile", action="store_true", help="time the compiled layers of a long run on a GPU"
    )
    parser.add_argument("--data", default=sample.VOTES, help="the votes that texts are sampled from")
    parser.add_argument("--repeats", type=int, default=5, help="number of runs; the median time is reported")
    parser.add_argument("--seed", type=int, default=1, help="the seed for sampling texts")
    return parser


def initialize_benchmark(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, TextSampler]:
    """Parse the flags, configure the process and print the setup.

    Args:
        parser: From `create_parser`.

    Returns:
        The flags and a text sampler. With `--shape`, `model` is a temporary directory with random weights,
        which exists as long as the flags do.
    """
    args = parser.parse_args()
    configure_process()
    print(
        f"{args.shape or args.model} on {get_default_device()}, {torch.get_num_threads()} threads, "
        f"medians of {args.repeats}"
    )
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    if args.shape:
        args.model_directory = tempfile.TemporaryDirectory()
        args.model = args.model_directory.name
        _save_random_model(args.shape, tokenizer, args.model)
    return args, TextSampler(args.data, tokenizer, args.seed)


def load_benchmark_model(args: argparse.Namespace) -> TransformersModel:
    """Return the model of the flags, which is compiled from its first call or never."""
    model = TransformersModel(args.model, args.dtype, cache_tokens=None)
    model.compilation.threshold_tokens = 0 if args.compile else None
    return model


def save_tiny_models(directory: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Save a policy and an NLI judge with random weights, in `policy/` and `judge/` under `directory`."""
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        id2label={0: "entailment", 1: "not_entailment"},
        initializer_range=0.2,  # large enough that responses get different scores
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    for name, model_class in (
        ("policy", AutoModelForCausalLM),
        ("judge", AutoModelForSequenceClassification),
    ):
        model_class.from_config(config).save_pretrained(directory / name)
        tokenizer.save_pretrained(directory / name)


@torch.no_grad()
def _save_random_model(config_path: str, tokenizer: PreTrainedTokenizerBase, directory: str) -> None:
    config = AutoConfig.from_pretrained(config_path)
    with get_default_device():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Zero the logits beyond the tokenizer's vocabulary, so that the sampled tokens can be decoded.
    model.get_output_embeddings().weight[len(tokenizer) :] = 0
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
