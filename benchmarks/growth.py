"""Times `label` at one and at ten times the users, prompts or history, and `check` on a million votes.

Each run is a separate process. The models are tiny, so that this project's code dominates the time.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.inputs import TextSampler, create_parser, initialize_benchmark, save_tiny_models
from benchmarks.timing import measure_command
from reward.storage.atomic_io import write_jsonl

BASE_SIZES = {"users": 16, "prompts": 8, "history": 4}  # `prompts` and `history` are per user
SCALE_FACTOR = 10
PROMPT_TOKENS = 12
RESPONSE_TOKENS = 40
CHECK_VOTES_PER_USER = 10


def write_label_inputs(directory: Path, texts: TextSampler, sizes: dict[str, int]) -> None:
    """Write `votes.jsonl` and `prompts.jsonl` in `directory`. `sizes` has the keys of `BASE_SIZES`."""
    votes = []
    for user_id in range(sizes["users"]):
        for _ in range(sizes["history"]):
            prompt = texts.sample_text(PROMPT_TOKENS)
            chosen = texts.sample_text(RESPONSE_TOKENS)
            rejected = texts.sample_text(RESPONSE_TOKENS)
            votes.append({"user_id": user_id, "prompt": prompt, "chosen": chosen, "rejected": rejected})
    write_jsonl(directory / "votes.jsonl", votes)

    prompts = []
    for user_id in range(sizes["users"]):
        for _ in range(sizes["prompts"]):
            prompts.append({"user_id": user_id, "prompt": texts.sample_text(PROMPT_TOKENS)})
    write_jsonl(directory / "prompts.jsonl", prompts)


def benchmark_label(texts: TextSampler, sizes: dict[str, int]) -> None:
    """Print the duration and peak memory of `label` on data of the given `sizes`."""
    with tempfile.TemporaryDirectory() as directory:
        save_tiny_models(Path(directory), texts.tokenizer)
        write_label_inputs(Path(directory), texts, sizes)
        measurement = measure_command(
            "label",
            "--preset=cpu",
            "--min_margin=0",
            f"--data={directory}/votes.jsonl",
            f"--prompts={directory}/prompts.jsonl",
            f"--output_dir={directory}/run",
            f"--model_name_or_path={directory}/policy",
            f"--judge={directory}/judge",
            "--max_new_tokens=8",
        )
    print(f"label {sizes}: {measurement}", flush=True)


def generate_votes(texts: TextSampler, vote_count: int) -> Iterator[dict[str, str | int]]:
    """Yield `vote_count` rows by cycling through the real votes, with a unique prefix on each prompt."""
    for index in range(vote_count):
        vote = texts.votes[index % len(texts.votes)]
        yield {
            "user_id": index // CHECK_VOTES_PER_USER,
            "prompt": f"{index} {vote.prompt[-1]['content']}",
            "chosen": vote.chosen,
            "rejected": vote.rejected,
        }


def benchmark_check(texts: TextSampler, vote_count: int) -> None:
    """Print the duration and peak memory of `check` on `vote_count` votes."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "votes.jsonl")
        write_jsonl(path, generate_votes(texts, vote_count))
        measurement = measure_command("check", f"--data={path}", f"--output_dir={directory}/run")
        print(f"check, {vote_count:,} votes in {path.stat().st_size / 1e9:.1f} GB: {measurement}")


def main() -> None:
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("--votes", type=int, default=10**6, help="number of votes for `check`")
    args, texts = initialize_benchmark(parser)
    print(f"--help       {measure_command('--help')}")
    benchmark_label(texts, BASE_SIZES)
    for dimension, size in BASE_SIZES.items():
        benchmark_label(texts, {**BASE_SIZES, dimension: size * SCALE_FACTOR})
    benchmark_check(texts, args.votes)


if __name__ == "__main__":
    main()
