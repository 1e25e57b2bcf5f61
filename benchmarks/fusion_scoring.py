"""Times a fusion on 8 completions of a 500-token prompt, against its expert run as a TRL reward model."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase

from benchmarks.inputs import TextSampler, create_parser, initialize_benchmark
from benchmarks.timing import print_timings, time_implementations
from reward import FusionReward
from reward.chat import Chat, parse_chat
from reward.fusion.expert import Expert
from reward.fusion.model import FusionModel
from reward.fusion.serialization import ExpertMetadata, FusionMetadata
from reward.fusion.training import HeadConfig

COMPLETION_COUNT = 8
PROMPT_TOKENS = 500
SEEDS = [0, 1, 2]


@dataclass(frozen=True)
class Batch:
    """The arguments of one call to a reward function."""

    prompts: list[Chat]
    completions: list[str]


def sample_batch(texts: TextSampler, completion_tokens: int) -> Batch:
    """Sample one prompt, and `COMPLETION_COUNT` completions of `completion_tokens` tokens each."""
    prompt = parse_chat(texts.sample_text(PROMPT_TOKENS))
    completions = [texts.sample_text(completion_tokens) for _ in range(COMPLETION_COUNT)]
    return Batch([prompt] * COMPLETION_COUNT, completions)


def build_untrained_fusion(expert: Expert) -> FusionReward:
    """Build a fusion of `expert` alone, with a randomly initialized head per seed."""
    feature_width = 2 * expert.width  # the readout concatenates last-token and mean pooling
    expert_metadata = ExpertMetadata(
        name=expert.name, revision="", max_tokens=expert.max_tokens, width=feature_width
    )
    metadata = FusionMetadata(experts=[expert_metadata], readout="0.75/both", head={}, seeds=SEEDS)
    heads = [HeadConfig().build_head([feature_width]).eval().requires_grad_(False) for _ in SEEDS]
    return FusionReward(FusionModel(metadata, heads), [expert], quality_floor=False)


@torch.inference_mode()
def score_like_trl(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, batch: Batch) -> torch.Tensor:
    """Score `batch` in one padded forward pass, as TRL's trainers run a reward model."""
    chats = []
    for prompt, completion in zip(batch.prompts, batch.completions, strict=True):
        chats.append([*prompt, {"role": "assistant", "content": completion}])
    rendered_chats = tokenizer.apply_chat_template(chats, tokenize=False)
    inputs = tokenizer(
        rendered_chats, return_tensors="pt", padding=True, padding_side="right", add_special_tokens=False
    )
    return model(**inputs.to(model.device)).logits.cpu()


def main() -> None:
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("--response_tokens", type=int, nargs="+", default=[100, 250])
    args, texts = initialize_benchmark(parser)

    # The expert gets a score head, so that the fusion cannot skip its last layers. Experts run
    # sequentially, so a single expert gives the same ratio as several.
    with tempfile.TemporaryDirectory() as directory:
        AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=1).save_pretrained(
            directory
        )
        texts.tokenizer.save_pretrained(directory)
        expert = Expert(directory, args.dtype)
        reward_model = expert.checkpoint.load(AutoModelForSequenceClassification)
        _ = expert.model  # load the weights before the directory is deleted
    fusion = build_untrained_fusion(expert)

    implementations: dict[str, Callable[[Batch], object]] = {
        "ours": lambda batch: fusion(batch.prompts, batch.completions),
        "TRL's reward-model path": partial(score_like_trl, reward_model, texts.tokenizer),
    }
    time_implementations(implementations, [Batch([parse_chat("Hi")], ["Hello"])])  # warm-up
    for token_count in args.response_tokens:
        print(f"Candidates of {token_count} tokens")
        batches = [sample_batch(texts, token_count) for _ in range(args.repeats)]
        print_timings(time_implementations(implementations, batches))


if __name__ == "__main__":
    main()
