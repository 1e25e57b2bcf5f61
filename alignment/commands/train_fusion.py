"""`personal-align train-fusion`: one reward from several frozen models, trained on the users' votes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np

from alignment.config.arguments import (
    ChecklistArguments,
    DataArguments,
    FusionArguments,
    OutputArguments,
    TestUserArguments,
)
from alignment.config.parser import parse_command
from alignment.data.forgotten import apply_deletion_record
from alignment.data.loading import load_votes
from alignment.data.splits import require_pairs, split_train_test
from alignment.data.user_leakage import build_training_user_rows
from alignment.report.fusion_tables import build_fusion_charts, build_fusion_tables
from alignment.run.context import RunContext
from alignment.run.counters import RunCounter
from alignment.run.distributed import is_main_process
from alignment.scoring.factory import build_checklist_reward, get_checklist_kwargs
from alignment.scoring.fusion_factory import FusionFactory
from alignment.storage.output_directory import MODEL_DIRECTORY, TRAINING_USERS_FILE
from reward.counters import Counters
from reward.data import Feedback, list_user_ids
from reward.evaluation.fusion_validation import compute_expert_shares, summarize_experiment
from reward.fusion.dataset import FeatureDataset
from reward.fusion.experiment import FusionExperiment
from reward.fusion.model import FusionModel
from reward.fusion.rating_pairs import build_pairs
from reward.storage.atomic_io import TEMPORARY_SUFFIX


@dataclass(frozen=True)
class TrainFusionOptions:
    """The argument groups of `train-fusion`."""

    data: DataArguments
    test_split: TestUserArguments
    fusion: FusionArguments
    checklist: ChecklistArguments
    output: OutputArguments


def run(argv: Sequence[str]) -> dict[str, Any]:
    """Extract the experts' features, train a fusion, save it, and report on its validation sets.

    Args:
        argv: The command's arguments.

    Returns:
        The contents of `results.json`.
    """
    settings = parse_command("train-fusion", TrainFusionOptions, argv)
    options = settings.options
    data = load_votes(options.data)
    apply_deletion_record(data, options.output.output_dir)
    feedback = _select_training_feedback(data.feedback, options)
    pairs = build_pairs(feedback)
    require_pairs(pairs, "training")
    is_personal = options.fusion.personal != "none" and len(list_user_ids(pairs)) > 1
    uses_checklist = is_personal and options.fusion.personal == "checklist"
    context = RunContext(settings, data, unused_options=() if uses_checklist else ("judge", "writer"))

    factory = FusionFactory(options.fusion, context.resources)
    checklist_reward = None
    checklist_kwargs = None
    if uses_checklist:
        checklist_reward = build_checklist_reward(options.checklist, feedback, context.cache)
        checklist_kwargs = get_checklist_kwargs(options.checklist)
    dataset = factory.build_dataset(pairs, checklist_reward)
    _record_counts(context.counters, dataset, test_pair_count=len(build_pairs(data.feedback)) - len(pairs))

    experiment = FusionExperiment(dataset, factory.search_space)
    model = experiment.build_model(factory.experts, is_personal, checklist_kwargs)
    _save_model(context, model, feedback)

    results = summarize_experiment(experiment, is_personal)
    return context.finish(
        dict(results),
        f"The fusion is in {context.output.model}. Use it with --reward {context.output.path}",
        build_fusion_tables(results),
        build_fusion_charts(results, compute_expert_shares(model, experiment)),
    )


def _select_training_feedback(
    feedback: Sequence[Feedback], options: TrainFusionOptions
) -> Sequence[Feedback]:
    """Remove the feedback that `eval-reward` tests on, unless `--test_users` is 0."""
    if not options.test_split.test_users:
        return feedback
    return split_train_test(feedback, options.test_split.test_users, options.fusion.split).train


def _record_counts(counters: Counters, dataset: FeatureDataset, test_pair_count: int) -> None:
    counters.add(RunCounter.PAIRS, len(dataset.pairs))
    counters.add(RunCounter.TEST_PAIRS, test_pair_count)
    for expert_name, features in dataset.features.items():
        counters.add(RunCounter.EXPERT_INPUTS_TRUNCATED, features.truncated_count, detail=expert_name)
    if dataset.checklist_rewards is not None:
        has_failure = np.isnan(dataset.checklist_rewards).any(axis=1)
        counters.add(RunCounter.PAIRS_WITH_FAILED_CHECKLIST, int(has_failure.sum()))


def _save_model(context: RunContext, model: FusionModel, feedback: Sequence[Feedback]) -> None:
    """Record the training users, then move the complete model directory into the output directory."""
    context.output.save_rows(TRAINING_USERS_FILE, build_training_user_rows(feedback))
    if is_main_process():
        temporary_directory = Path(mkdtemp(prefix=".", suffix=TEMPORARY_SUFFIX, dir=context.output.path))
        model.save(temporary_directory / MODEL_DIRECTORY)
        context.output.replace_model(temporary_directory / MODEL_DIRECTORY, context.output.model)
        temporary_directory.rmdir()
