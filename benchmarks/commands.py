"""Times every command that ends by itself, as a separate process with the `cpu` preset, on real votes."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmarks.inputs import create_parser, initialize_benchmark, save_tiny_models
from benchmarks.timing import measure_command
from reward.data import Preference
from reward.storage.atomic_io import write_jsonl

MAX_VOTES_PER_USER = 12
UPDATE_FRACTION = 0.25  # the size of the new log, relative to the first
NEW_TOKENS = 32


def select_votes(votes: Sequence[Preference], vote_count: int) -> list[Preference]:
    """Return the first `vote_count` votes in the order of their users, with a limit for each user."""
    counts_by_user: Counter[str | None] = Counter()
    selected_votes = []
    for vote in sorted(votes, key=lambda vote: vote.user_id or ""):
        counts_by_user[vote.user_id] += 1
        if counts_by_user[vote.user_id] <= MAX_VOTES_PER_USER:
            selected_votes.append(vote)
    return selected_votes[:vote_count]


def build_commands(directory: Path, user_id: str, is_tiny: bool) -> dict[str, list[str]]:
    """Return the flags of each command, in an order in which a command follows the run that it reads.

    Args:
        directory: Has `votes.jsonl`, `new.jsonl` and the tiny models, and receives an output per command.
        user_id: The user to forget.
        is_tiny: Whether to use the tiny models, without the quality floor.
    """
    reward = ["--preset=cpu", f"--data={directory}/votes.jsonl"]
    policy = []
    experts = []
    auto = []
    student = []
    if is_tiny:
        reward += [f"--judge={directory}/judge", "--quality_floor=false"]
        policy = [f"--model_name_or_path={directory}/policy"]
        experts = [f"--experts={directory}/policy"]
        auto = [f"--auto_experts={directory}/policy"]
        student = [f"--model_name_or_path={directory}/judge", "--student_layers=1"]
    sampling = [*reward, *auto, *policy, f"--max_new_tokens={NEW_TOKENS}"]
    dpo_directory = f"{directory}/dpo"
    flags_by_command = {
        "check": sampling,
        "checklists": reward,
        "score": [*reward, *auto],
        "eval-reward": reward,
        "train-fusion": [*reward, *experts],
        "train-judge": [*reward, *student],
        "train-generator": [*reward, *policy],
        "best-of-n": sampling,
        "refine": sampling,
        "label": [*sampling, "--min_margin=0"],
        "grpo": [*reward, *auto, *policy, f"--max_completion_length={NEW_TOKENS}"],
        "dpo": [*sampling, "--min_margin=0"],
        "eval-policy": [*sampling, f"--policies={dpo_directory}"],
        "export": [f"--run={dpo_directory}"],
        "update": [f"--previous_run={dpo_directory}", f"--data={directory}/new.jsonl"],
    }
    commands = {
        name: [*flags, f"--output_dir={directory / name}"] for name, flags in flags_by_command.items()
    }
    return commands | {"forget": [f"--user={user_id}", f"--output_dir={dpo_directory}"]}


def main() -> None:
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("--votes", type=int, nargs="+", default=[60], help="the sizes of the input")
    parser.add_argument("--commands", nargs="+", help="by default all; four of them read the run of dpo")
    parser.add_argument("--tiny", action="store_true", help="use tiny models, to time all but the models")
    args, texts = initialize_benchmark(parser)

    for vote_count in args.votes:
        votes = select_votes(texts.votes, round(vote_count * (1 + UPDATE_FRACTION)))
        rows = [vote.to_dict() for vote in votes]
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            write_jsonl(directory / "votes.jsonl", rows[:vote_count])
            write_jsonl(directory / "new.jsonl", rows[vote_count:])
            save_tiny_models(directory, texts.tokenizer)
            for name, flags in build_commands(directory, str(votes[0].user_id), args.tiny).items():
                if args.commands is None or name in args.commands:
                    print(f"{name:16} {vote_count:6,} votes {measure_command(name, *flags)}", flush=True)


if __name__ == "__main__":
    main()
