"""`personal-align train-judge`: distil a judge into a small one, with a cascade to its teacher."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from accelerate import PartialState
from trl import ModelConfig

from alignment.config.arguments import ChecklistArguments, DataArguments, TestUserArguments
from alignment.config.parser import parse_command
from alignment.data.forgotten import apply_deletion_record
from alignment.data.loading import CommandData, filter_known_users, load_votes, parse_column_mapping
from alignment.distillation.arguments import DistillationArguments
from alignment.distillation.comparison import JudgeComparison, select_threshold
from alignment.distillation.counters import DistillationCounter
from alignment.distillation.examples import ExampleSet, build_examples, label_examples
from alignment.distillation.replay import ReplayJudge
from alignment.distillation.report import (
    DistillationResults,
    build_distillation_tables,
    format_recommendation,
    measure_split,
)
from alignment.distillation.splits import FeedbackSplits, split_feedback
from alignment.distillation.student_training import (
    build_judge_config,
    create_student,
    save_threshold,
    train_student,
)
from alignment.distillation.timing import measure_speed
from alignment.distillation.trainer import DistillationConfig
from alignment.distillation.training_users import check_source_models, list_training_users
from alignment.report.charts import plot_training_curves
from alignment.run.context import RunContext
from alignment.run.distributed import is_main_process
from alignment.run.usage import Stage, measure_stage
from alignment.scoring.factory import build_checklist_reward
from alignment.scoring.scorer import Scorer
from alignment.storage.output_directory import EXAMPLES_FILE, TRAINING_USERS_FILE
from alignment.training.publishing import upload_model
from reward import ChecklistReward
from reward.checklist.judges import CascadeJudge, Judge
from reward.checklist.judges.loading import load_student
from reward.checklist.writers import CatalogWriter
from reward.data import Query, Response, load_responses
from reward.errors import InputError


@dataclass(frozen=True)
class TrainJudgeOptions:
    """The argument groups of `train-judge`."""

    data: DataArguments
    test_split: TestUserArguments
    checklist: ChecklistArguments
    distillation: DistillationArguments
    model: ModelConfig
    training: DistillationConfig


@dataclass(frozen=True)
class _LabeledData:
    """The labeled splits, with the reward that wrote their checklists and the teacher that labeled them."""

    reward: ChecklistReward
    teacher: ReplayJudge
    training: ExampleSet
    validation: ExampleSet
    test: ExampleSet


def run(argv: Sequence[str]) -> dict[str, Any]:
    """Train a student on a teacher's judgments, select the cascade's threshold, and test both.

    Args:
        argv: The command-line arguments after the command's name.

    Returns:
        The content of `results.json`.

    Raises:
        InputError: If an option or the data is invalid, or a split has no response.
        JudgmentError: If the teacher fails on more than `--max_failure_rate` of a split.
    """
    config = parse_command("train-judge", TrainJudgeOptions, argv)
    options = config.options
    args = options.distillation
    inputs = load_votes(options.data, prompt_paths=[args.responses])
    apply_deletion_record(inputs, config.resolved["output_dir"])
    splits = split_feedback(inputs.feedback, args.split, options.test_split.test_users, args.validation_users)
    responses = _load_extra_responses(options, inputs)
    training_responses = splits.select_training_rows(responses)
    check_source_models(config.resolved, splits)
    student = create_student(options.model, options.training, args.student_layers)
    context = RunContext(config, inputs)
    context.counters.add(DistillationCounter.RESPONSES_HELD_OUT, len(responses) - len(training_responses))

    data = _label_splits(context, options, splits, training_responses)
    training_users = list_training_users(config.resolved, splits, training_responses)
    context.output.save_rows(TRAINING_USERS_FILE, training_users)
    context.memory.release_all()

    judge_config = build_judge_config(options.checklist.judge, options.checklist.judge_kind, data.teacher)
    record = train_student(
        context,
        student,
        data.training,
        judge_config,
        options.training,
        options.model,
        args.distillation_temperature,
    )

    trained_student = load_student(
        context.output.model, judge_config["response_only"], options.checklist.judge_dtype
    )
    results = _evaluate_student(context, options, data, splits, trained_student)
    PartialState().wait_for_everyone()  # Other ranks may still be reading the model directory.
    save_threshold(context.output.model, judge_config, results["threshold"])
    if options.training.push_to_hub and is_main_process():
        upload_model(context.output, options.training)

    recommendation = format_recommendation(results, str(context.output.path))
    return context.finish(
        {"steps": record["steps"], "layers": student.layer_indices, **results},
        f"The judge is in {context.output.model}. {recommendation}",
        build_distillation_tables(results),
        list(plot_training_curves({"student": record["log"]})),
    )


def _load_extra_responses(options: TrainJudgeOptions, inputs: CommandData) -> list[Response]:
    path = options.distillation.responses
    if not path:
        return []
    responses = load_responses(path, parse_column_mapping(options.data))
    return filter_known_users(responses, path, inputs, options.data)


def _label_splits(
    context: RunContext,
    options: TrainJudgeOptions,
    splits: FeedbackSplits,
    extra_responses: Sequence[Response],
) -> _LabeledData:
    """Write each split's checklists, judge its responses with the teacher, and save `examples.jsonl`."""
    args = options.distillation
    training_feedback = splits.validation.train
    # The quality floor does not use the judge, so it would only hide differences between judges.
    checklist_args = replace(options.checklist, quality_floor=False)
    reward = build_checklist_reward(checklist_args, training_feedback, context.cache, training_feedback)
    scorer = Scorer(reward, resources=context.resources)
    teacher = ReplayJudge(reward.judge, context.cache)
    catalog = [entry.criterion for entry in CatalogWriter(teacher).entries]

    def label_split(name: str, records: Sequence[Query], max_responses: int) -> ExampleSet:
        example_set = build_examples(name, records, scorer, catalog, max_responses)
        if records and not example_set.examples_by_key:
            raise InputError(
                f"The {name} split has no response with a checklist. Pass --data with votes, ratings or "
                "comments on responses, or change --test_users and --validation_users."
            )
        return label_examples(example_set, teacher, options.checklist.max_failure_rate, context.counters)

    # Held-out feedback joins the history only after the checklists of the earlier splits are written.
    training = label_split("training", [*training_feedback, *extra_responses], args.max_responses)
    reward.add_votes(splits.validation.test_history)
    validation = label_split("validation", splits.validation.test, args.max_eval_responses)
    if splits.test.test:
        reward.add_votes(splits.test.test_history)
    test = label_split("test", splits.test.test, args.max_eval_responses)

    rows = []
    for example_set in (training, validation, test):
        rows += [{**example.to_row(), "split": example_set.name} for example in example_set.examples]
    context.output.save_rows(EXAMPLES_FILE, rows)
    return _LabeledData(reward, teacher, training, validation, test)


@measure_stage(Stage.EVALUATION)
def _evaluate_student(
    context: RunContext,
    options: TrainJudgeOptions,
    data: _LabeledData,
    splits: FeedbackSplits,
    student: Judge,
) -> DistillationResults:
    """Select the threshold on the validation split, then measure the teacher, the student and the cascade."""
    args = options.distillation
    context.memory.activate(data.reward, student)
    training_criteria = {text for example in data.training.examples for text in example.judge_input.criteria}
    replayed_student = ReplayJudge(student, context.cache)

    validation = JudgeComparison(data.validation, data.reward, data.teacher, training_criteria, splits.by)
    threshold = select_threshold(validation, replayed_student, args.max_accuracy_drop, args.min_agreement)
    judges = _list_judges(data.teacher, replayed_student, threshold)
    results = DistillationResults(threshold=threshold, validation=measure_split(validation, judges))
    if data.test.examples:
        test = JudgeComparison(data.test, data.reward, data.teacher, training_criteria, splits.by)
        results["test"] = measure_split(test, judges)

    timed_examples = (data.test.examples or data.validation.examples)[: args.timed_responses]
    if timed_examples:
        results["milliseconds_per_judgment"] = measure_speed(
            _list_judges(data.reward.judge, student, threshold),
            [example.judge_input for example in timed_examples],
            context.cache,
        )
    context.memory.release_all()
    return results


def _list_judges(teacher: Judge, student: Judge, threshold: float) -> dict[str, Judge]:
    return {"teacher": teacher, "student": student, "cascade": CascadeJudge(student, teacher, threshold)}
