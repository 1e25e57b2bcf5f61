"""`personal-align eval-reward`: pairwise accuracy on users held out from training and model selection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from alignment.config.arguments import (
    AutoArguments,
    ChecklistArguments,
    DataArguments,
    FusionArguments,
    OutputArguments,
    TestUserArguments,
)
from alignment.config.parser import parse_command
from alignment.data.forgotten import apply_deletion_record
from alignment.data.loading import CommandData, load_votes, parse_column_mapping
from alignment.data.splits import EvaluationSplit, TrainTestSplit, require_pairs, split_train_test
from alignment.data.user_leakage import check_user_leakage
from alignment.evaluation.reward_arguments import EvaluationArguments
from alignment.evaluation.reward_evaluator import FoldEvaluator, measure_pooled_diagnostics
from alignment.evaluation.reward_results import build_reward_rows, summarize_folds
from alignment.report.reward_tables import build_reward_tables, plot_accuracy
from alignment.run.context import RunContext
from alignment.run.resources import RunResources
from alignment.storage.output_directory import REWARDS_FILE
from reward.data import Feedback, Preference, load_feedback
from reward.data.splits import create_folds


@dataclass(frozen=True)
class EvalRewardOptions:
    """The argument groups of `eval-reward`."""

    data: DataArguments
    test_split: TestUserArguments
    checklist: ChecklistArguments
    auto: AutoArguments
    fusion: FusionArguments
    evaluation: EvaluationArguments
    output: OutputArguments


def run(argv: Sequence[str]) -> Mapping[str, object]:
    """Evaluate the requested rewards on held-out preference pairs.

    Args:
        argv: The command-line arguments after the command name.

    Returns:
        The contents of `results.json`.

    Raises:
        InputError: If a flag or the data is invalid, or if a model was trained on a test user.
    """
    config = parse_command("eval-reward", EvalRewardOptions, argv)
    options = config.options
    options.evaluation.check_values()

    inputs = load_votes(options.data)
    apply_deletion_record(inputs, options.output.output_dir)
    splits = [EvaluationSplit.from_feedback(split) for split in _create_splits(inputs, options)]
    splits = [split for split in splits if split.test]
    _check_test_pairs(splits, options, config.resolved)
    context = RunContext(
        config, inputs, unused_options=() if options.evaluation.fusion_steps else ("experts",)
    )

    # Every evaluator is constructed before any runs, so that an invalid flag fails early.
    evaluators = [_create_evaluator(split, inputs.feedback, options, context.resources) for split in splits]
    folds = [evaluator.evaluate_methods() for evaluator in evaluators]
    diagnostics = measure_pooled_diagnostics(evaluators, options.evaluation, context.memory)
    resample_prompts = options.fusion.split == "both"
    results = summarize_folds(
        folds, diagnostics, options.evaluation.rewards, resample_prompts=resample_prompts
    )

    context.output.save_rows(REWARDS_FILE, build_reward_rows(folds))
    message = f"Every reward is in {context.output.path / REWARDS_FILE}."
    return context.finish(dict(results), message, build_reward_tables(results), [plot_accuracy(results)])


def _create_splits(inputs: CommandData, options: EvalRewardOptions) -> list[TrainTestSplit[Feedback]]:
    """Return one split per fold with `--folds`, and a single split otherwise."""
    votes = inputs.feedback
    if options.evaluation.train_data:
        train_votes = load_feedback(options.evaluation.train_data, parse_column_mapping(options.data))
        return [TrainTestSplit(inputs.filter_forgotten_rows(train_votes), votes, votes)]
    if not options.evaluation.folds:
        return [split_train_test(votes, options.test_split.test_users, options.fusion.split)]

    splits = []
    for masks in create_folds(votes, options.evaluation.folds, options.fusion.split):
        subsets = [list(compress(votes, mask)) for mask in masks]
        splits.append(TrainTestSplit(*subsets))
    return splits


def _check_test_pairs(
    splits: Sequence[EvaluationSplit], options: EvalRewardOptions, resolved_options: dict[str, Any]
) -> None:
    test_pairs: list[Preference] = []
    for split in splits:
        test_pairs.extend(split.test)
    require_pairs(test_pairs, "test")
    check_user_leakage("--judge", [options.checklist.judge], test_pairs, resolved_options)
    check_user_leakage("--compare_judges", options.evaluation.compare_judges, test_pairs, resolved_options)
    check_user_leakage("--writer", [options.checklist.writer], test_pairs, resolved_options)
    check_user_leakage("--compare_writers", options.evaluation.compare_writers, test_pairs, resolved_options)
    check_user_leakage("--rewards", options.evaluation.rewards, test_pairs, resolved_options)


def _create_evaluator(
    split: EvaluationSplit, history: Sequence[Feedback], options: EvalRewardOptions, resources: RunResources
) -> FoldEvaluator:
    return FoldEvaluator(
        split=split,
        history=history,
        checklist_args=options.checklist,
        auto_args=options.auto,
        fusion_args=options.fusion,
        args=options.evaluation,
        seed=options.output.seed,
        resources=resources,
    )
