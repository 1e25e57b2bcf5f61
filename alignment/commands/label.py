"""`personal-align label`: build the preference pairs of `dpo`, without training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from alignment.commands.pipeline import SamplerFactory, prepare_groups
from alignment.config.arguments import (
    DataArguments,
    OutputArguments,
    PairArguments,
    PolicyArguments,
    RewardArguments,
)
from alignment.config.parser import parse_command
from alignment.data.forgotten import apply_deletion_record
from alignment.data.loading import load_training_inputs
from alignment.run.context import RunContext
from alignment.scoring.scorer import Scorer
from alignment.storage.output_directory import PAIRS_FILE
from alignment.training.preference_pairs import build_pairs


@dataclass(frozen=True)
class LabelOptions:
    """The argument groups of `label`."""

    data: DataArguments
    reward: RewardArguments
    pairs: PairArguments
    policy: PolicyArguments
    output: OutputArguments


def run(argv: Sequence[str]) -> dict[str, Any]:
    """Build preference pairs, and save them as `pairs.jsonl`.

    Args:
        argv: The command-line arguments after the command's name.

    Returns:
        The content of `results.json`.

    Raises:
        InputError: If an option or the data is invalid.
    """
    config = parse_command("label", LabelOptions, argv)
    options = config.options
    inputs = load_training_inputs(options.data, options.pairs.prompts)
    apply_deletion_record(inputs, options.output.output_dir)
    context = RunContext(config, inputs)
    create_sampler = SamplerFactory(context, options.policy, options.pairs, options.output.seed)
    sampler = create_sampler()
    scorer = Scorer.from_arguments(options.reward, context.inputs.feedback, context.resources)

    groups = prepare_groups(context, scorer, sampler, options.pairs.contrast_users)
    pairs = build_pairs(groups, scorer, sampler, options.pairs)
    context.output.save_rows(PAIRS_FILE, pairs)

    return context.finish({}, f"The pairs are in {context.output.path / PAIRS_FILE}.")
