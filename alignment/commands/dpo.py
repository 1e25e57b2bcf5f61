"""`personal-align dpo`: train one profile-conditioned policy for all users, with DPO."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import PositiveInt
from trl import DPOConfig, ModelConfig

from alignment.commands.pipeline import SamplerFactory, finish_training, prepare_groups
from alignment.commands.training_context import TrainingContext
from alignment.config.arguments import (
    DataArguments,
    GateArguments,
    HeldOutArguments,
    PairArguments,
    RewardArguments,
    UpdateArguments,
    define_option,
)
from alignment.config.parser import parse_command
from alignment.scoring.scorer import Scorer, Task
from alignment.storage.output_directory import PAIRS_FILE, ROUNDS_DIRECTORY
from alignment.training.dpo import PretokenizedDPOTrainer, tokenize_pairs
from alignment.training.launch import validate_launch, validate_reward
from alignment.training.preference_pairs import build_pairs
from alignment.training.record import TrainingRecord
from alignment.training.rows import PreferencePair
from alignment.training.runner import load_initial_policy, run_training
from reward.models.template import ChatTemplate


@dataclass
class RoundArguments:
    """Iterative DPO."""

    rounds: PositiveInt = define_option(
        1, "Number of DPO rounds. Each samples from the latest policy and continues training it."
    )


@dataclass(frozen=True)
class DPOOptions:
    """The argument groups of `dpo`."""

    data: DataArguments
    update: UpdateArguments
    reward: RewardArguments
    pairs: PairArguments
    rounds: RoundArguments
    held_out: HeldOutArguments
    gates: GateArguments
    model: ModelConfig
    training: DPOConfig


def run(argv: Sequence[str]) -> dict[str, Any]:
    """Build preference pairs, train the policy on them, and evaluate it on held-out prompts.

    Args:
        argv: The command-line arguments after the command's name.

    Returns:
        The content of `results.json`.

    Raises:
        InputError: If an option or the data is invalid, or no pair is left to train on.
        SystemExit: With status 3 if a gate fails, after all outputs are saved.
    """
    config = parse_command("dpo", DPOOptions, argv)
    options = config.options
    validate_launch(options.training, options.model, options.reward)
    context = TrainingContext(config, options.pairs.prompts)
    template = load_initial_policy(context.model_args).template
    create_sampler = SamplerFactory(context, context.model_args, options.pairs, options.training.seed)
    scorer = context.build_scorer()
    validate_reward(scorer.reward, context.inputs.train, template)

    groups = prepare_groups(context, scorer, create_sampler(), options.pairs.contrast_users, context.update)
    records = _run_rounds(context, options, groups, scorer, create_sampler, template)

    return finish_training(context, scorer, create_sampler, options.held_out.eval_samples, records)


def _run_rounds(
    context: TrainingContext,
    options: DPOOptions,
    groups: Sequence[Sequence[Task]],
    scorer: Scorer,
    create_sampler: SamplerFactory,
    template: ChatTemplate,
) -> dict[str, TrainingRecord]:
    """Alternate between building pairs and training. Return each round's record, by its label in charts."""
    latest_directory: Path | None = None
    saved_pairs: list[PreferencePair] = []
    records = {}
    for round_number in range(1, options.rounds.rounds + 1):
        seed_offset = round_number - 1
        pairs = build_pairs(groups, scorer, create_sampler(latest_directory, seed_offset), options.pairs)
        for pair in pairs:
            saved_pairs.append({**pair, "round": round_number})
        context.output.save_rows(PAIRS_FILE, saved_pairs)

        rows = tokenize_pairs(pairs, template, options.training.max_length, context.counters)
        initial_policy = load_initial_policy(context.model_args, latest_directory)
        if round_number == options.rounds.rounds:
            latest_directory = context.output.model
        else:
            latest_directory = context.output.path / ROUNDS_DIRECTORY / str(round_number)
        context.memory.release_all()
        records[f"round {round_number}"] = run_training(
            PretokenizedDPOTrainer,
            rows,
            initial_policy,
            options.training,
            context.model_args,
            context.output,
            model_directory=latest_directory,
        )
    return records
