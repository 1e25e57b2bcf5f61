"""`personal-align train-generator`: train a checklist generator from votes, in the paper's six steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from trl import ModelConfig, SFTConfig

from alignment.config.arguments import (
    ChecklistArguments,
    DataArguments,
    GeneratorArguments,
    SamplingArguments,
    TestUserArguments,
)
from alignment.config.parser import parse_command
from alignment.data.forgotten import apply_deletion_record
from alignment.data.loading import load_votes
from alignment.inference.sampler import Sampler
from alignment.report.charts import plot_training_curves
from alignment.run.context import RunContext
from alignment.run.counters import RunCounter
from alignment.scoring.factory import build_checklist_reward
from alignment.storage.output_directory import EXAMPLES_FILE, TEACHER_FILE, TRAINING_USERS_FILE
from alignment.training.generator_sft import (
    PretokenizedSFTTrainer,
    add_negatives,
    serialize_example,
    tokenize_examples,
    validate_sft_options,
)
from alignment.training.launch import validate_launch
from alignment.training.record import TrainingRecord
from alignment.training.runner import load_initial_policy, run_training
from reward import ChecklistReward
from reward.checklist.generator.examples import (
    GeneratorExample,
    build_teacher_inputs,
    find_distant_users,
    label_examples,
    run_rejection_sampling,
)
from reward.checklist.generator.teachers import CatalogTeacher, PromptedTeacher, Teacher
from reward.checklist.writers import CatalogWriter, PromptedWriter, Writer
from reward.checklist.writers.trained import (
    GENERATOR_CONFIG_NAME,
    build_generator_config,
    create_structured_generator,
)
from reward.data import Preference, split_by_user
from reward.errors import InputError
from reward.models.embedding import Embedder
from reward.models.loading import load_model
from reward.models.protocol import LanguageModel
from reward.models.transformers_model import TransformersModel


@dataclass(frozen=True)
class TrainGeneratorOptions:
    """The argument groups of `train-generator`."""

    data: DataArguments
    test_split: TestUserArguments
    checklist: ChecklistArguments
    generator: GeneratorArguments
    model: ModelConfig
    training: SFTConfig


@dataclass(frozen=True)
class _Models:
    """The models of the stages. They are created first, so that a wrong name fails before any work."""

    reward: ChecklistReward
    teacher: Teacher
    student: TransformersModel
    embedder: Embedder
    negative_sampler: Sampler


def run(argv: Sequence[str]) -> dict[str, Any]:
    """Build labeled checklists with a teacher, and fine-tune the generator on them.

    Args:
        argv: The command-line arguments after the command's name.

    Returns:
        The content of `results.json`.

    Raises:
        InputError: If an option or the data is invalid, or no example is left to train on.
    """
    config = parse_command("train-generator", TrainGeneratorOptions, argv)
    options = config.options
    _validate_shares(options.generator)
    validate_sft_options(options.training)
    validate_launch(options.training, options.model)
    inputs = load_votes(options.data, require_users=True)
    apply_deletion_record(inputs, config.resolved["output_dir"])
    preferences = _exclude_test_users(inputs.history, options.test_split.test_users)
    context = RunContext(config, inputs, unused_options=["writer"])
    context.counters.add(RunCounter.TEST_USER_PAIRS, len(inputs.history) - len(preferences))
    models = _create_models(context, options, preferences)

    examples = _generate_examples(context, options, models, preferences)
    profiles = _write_profiles(models.reward)
    examples, clusters = _add_contrast_negatives(context, options, models, examples, profiles)
    examples = _label_by_saliency(context, options, models, examples)
    record = _train_student(context, options, models, examples)
    _save_training_users(context, models.reward, profiles, clusters)

    return context.finish(
        {"steps": record["steps"]},
        f"The generator is in {context.output.model}. Use it with --writer {context.output.path}",
        charts=list(plot_training_curves({"generator": record["log"]})),
    )


def _validate_shares(args: GeneratorArguments) -> None:
    if not args.essential_share <= args.important_share <= 1:
        raise InputError(
            "--essential_share must be at most --important_share, which must be at most 1; "
            f"got {args.essential_share} and {args.important_share}."
        )


def _exclude_test_users(preferences: list[Preference], test_users: float) -> Sequence[Preference]:
    if not test_users:
        return preferences
    train_preferences, _ = split_by_user(preferences, test_users)
    return train_preferences


def _create_models(
    context: RunContext, options: TrainGeneratorOptions, preferences: Sequence[Preference]
) -> _Models:
    checklist_args = replace(options.checklist, writer=options.generator.teacher, team_criteria=None)
    reward = build_checklist_reward(checklist_args, preferences, context.cache)
    teacher = _create_teacher(reward.writer, options)
    student = load_initial_policy(options.model)
    embedder = Embedder(options.generator.embedder)

    negative_model: LanguageModel = student
    if options.generator.negative_model:
        negative_model = load_model(options.generator.negative_model)
    elif isinstance(teacher.profiler, PromptedWriter):
        negative_model = teacher.profiler.model
    sampling_args = SamplingArguments(max_new_tokens=options.generator.negative_tokens)
    negative_sampler = Sampler(negative_model, sampling_args, options.training.seed, context.resources)
    return _Models(reward, teacher, student, embedder, negative_sampler)


def _create_teacher(writer: Writer, options: TrainGeneratorOptions) -> Teacher:
    if isinstance(writer, CatalogWriter):
        return CatalogTeacher(writer)
    if isinstance(writer, PromptedWriter):
        return PromptedTeacher(writer, options.training.seed)
    raise InputError(
        "--teacher must be a language model or a catalog, not a trained generator; "
        f"got {options.generator.teacher}."
    )


def _generate_examples(
    context: RunContext, options: TrainGeneratorOptions, models: _Models, preferences: Sequence[Preference]
) -> list[GeneratorExample]:
    """Rejection-sample a teacher checklist for each preference, and save them as `teacher.jsonl`."""
    teacher_inputs = build_teacher_inputs(preferences, models.reward.history, context.counters)
    examples = run_rejection_sampling(
        teacher_inputs,
        models.teacher,
        models.reward,
        options.generator.max_attempts,
        context.counters,
        context.memory,
    )
    context.output.save_rows(TEACHER_FILE, map(serialize_example, examples))
    return examples


def _write_profiles(reward: ChecklistReward) -> dict[str, str]:
    """Return the profile texts by user ID, without the users for whom none could be written."""
    user_ids = list(reward.history.by_user)
    profiles = reward.write_user_profiles(user_ids)
    return {user_id: profile.text for user_id, profile in zip(user_ids, profiles, strict=True) if profile}


def _add_contrast_negatives(
    context: RunContext,
    options: TrainGeneratorOptions,
    models: _Models,
    examples: list[GeneratorExample],
    profiles: dict[str, str],
) -> tuple[list[GeneratorExample], dict[str, int]]:
    """Return the examples with completions for distant users as negatives, and each user's cluster."""
    clusters: dict[str, int] = {}
    if options.generator.negative_users and profiles:
        context.memory.activate(models.embedder)
        clusters, distant_users = find_distant_users(
            examples,
            profiles,
            models.embedder,
            options.generator.clusters,
            options.generator.negative_users,
            options.generator.negative_candidates,
            options.training.seed,
        )
        history = models.reward.history
        examples = add_negatives(examples, distant_users, models.teacher, history, models.negative_sampler)
    context.counters.add(RunCounter.CLUSTERS, len(set(clusters.values())))
    return examples, clusters


def _label_by_saliency(
    context: RunContext, options: TrainGeneratorOptions, models: _Models, examples: list[GeneratorExample]
) -> list[GeneratorExample]:
    """Label each criterion's importance, and save the result as `examples.jsonl`."""
    thresholds = (options.generator.essential_share, options.generator.important_share)
    context.memory.activate(models.reward)
    labeled_examples = label_examples(examples, models.reward, thresholds, context.counters)
    context.memory.release_all()
    context.output.save_rows(EXAMPLES_FILE, map(serialize_example, labeled_examples))
    return labeled_examples


def _train_student(
    context: RunContext, options: TrainGeneratorOptions, models: _Models, examples: list[GeneratorExample]
) -> TrainingRecord:
    generator_config = build_generator_config(models.teacher.profiler, options.checklist.max_criteria)
    generator = create_structured_generator(models.student, generator_config)
    template = models.student.template
    rows = tokenize_examples(examples, generator, template, options.training.max_length, context.counters)
    return run_training(
        PretokenizedSFTTrainer,
        rows,
        models.student,
        options.training,
        options.model,
        context.output,
        extra_files={GENERATOR_CONFIG_NAME: generator_config},
    )


def _save_training_users(
    context: RunContext, reward: ChecklistReward, profiles: dict[str, str], clusters: dict[str, int]
) -> None:
    rows = [
        {"user_id": user_id, "profile": profiles.get(user_id), "cluster": clusters.get(user_id)}
        for user_id in reward.history.by_user
    ]
    context.output.save_rows(TRAINING_USERS_FILE, rows)
