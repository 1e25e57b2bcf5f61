"""Loading and training the student, and the judge.json that makes its directory a judge."""

from copy import copy
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download
from trl import ModelConfig

from alignment.distillation.counters import DistillationCounter
from alignment.distillation.examples import ExampleSet
from alignment.distillation.label_student import LabelStudent
from alignment.distillation.nli_student import NliStudent
from alignment.distillation.trainer import DistillationConfig, DistillationTrainer, Student
from alignment.run.context import RunContext
from alignment.run.distributed import is_main_process
from alignment.run.usage import Stage, measure_stage
from alignment.training.launch import validate_launch
from alignment.training.record import TrainingRecord
from alignment.training.runner import run_training
from reward.checklist.judges import Judge
from reward.checklist.judges.distilled import (
    JUDGE_CONFIG_NAME,
    JUDGE_FORMAT_VERSION,
    DistilledJudgeConfig,
    JudgeKind,
    remove_context,
)
from reward.checklist.judges.entailment import get_nli_label_ids
from reward.checklist.judges.protocol import get_capabilities
from reward.errors import InputError
from reward.models.checkpoints import Checkpoint
from reward.models.loading import get_model_path
from reward.storage.atomic_io import read_json, write_json
from reward.storage.run_config import resolve_name

UNSUPPORTED_MODEL_OPTIONS = ("use_peft", "load_in_4bit", "load_in_8bit")
MODEL_FILE_PATTERNS = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.txt"]


def create_student(model_args: ModelConfig, args: DistillationConfig, max_layers: int) -> Student:
    """Create the student of `--model_name_or_path`, and check that it can be trained. No weights load.

    Args:
        model_args: The model options.
        args: The trainer's options.
        max_layers: As in `NliStudent`.

    Returns:
        An `NliStudent` for an NLI model, and a `LabelStudent` for a language model.

    Raises:
        InputError: If the model is of neither kind, or an option is not supported.
    """
    for option in UNSUPPORTED_MODEL_OPTIONS:
        if getattr(model_args, option):
            raise InputError(
                f"--{option} true is not supported: all weights of a student are trained, because an adapter "
                f"would slow down every judgment. Pass --{option} false."
            )
    name = get_model_path(model_args.model_name_or_path)
    if model_args.model_revision not in (None, "main"):
        name = snapshot_download(name, revision=model_args.model_revision, allow_patterns=MODEL_FILE_PATTERNS)
    checkpoint = Checkpoint(name)
    if checkpoint.base is not None:
        raise InputError(f"--model_name_or_path {name} is an adapter. Merge it with `personal-align export`.")
    if get_nli_label_ids(checkpoint.config) is not None:
        nli_args = copy(args)
        nli_args.use_cpu = True  # This skips the check of GPU memory, which is for language models.
        validate_launch(nli_args, model_args)
        return NliStudent(name, max_layers)
    if not checkpoint.tokenizer.chat_template:
        raise InputError(
            f"--model_name_or_path {name} cannot be a student: it has neither an `entailment` class nor a "
            "chat template. Pass an NLI model or an instruction-tuned language model."
        )
    validate_launch(args, model_args)
    return LabelStudent(name)


def build_judge_config(teacher_name: str, teacher_kind: JudgeKind, teacher: Judge) -> DistilledJudgeConfig:
    """Return judge.json without a threshold. A local teacher's path is valid in any working directory."""
    return DistilledJudgeConfig(
        format=JUDGE_FORMAT_VERSION,
        teacher=resolve_name(teacher_name),
        teacher_kind=teacher_kind,
        response_only=get_capabilities(teacher).response_only,
        threshold=None,
    )


@measure_stage(Stage.TRAINING)
def train_student(
    context: RunContext,
    student: Student,
    training_set: ExampleSet,
    judge_config: DistilledJudgeConfig,
    args: DistillationConfig,
    model_args: ModelConfig,
    temperature: float,
) -> TrainingRecord:
    """Train the student into the run's `model/`, unless it is there already. Every rank must call this.

    Args:
        context: The run.
        student: The student.
        training_set: The labeled examples.
        judge_config: The judge.json to save with the weights.
        args: The trainer's options. Nothing is uploaded, because the judge has no threshold yet.
        model_args: The model options.
        temperature: As in `compute_distillation_loss`.

    Returns:
        The record that is saved with the weights.
    """
    rows = []
    for example in training_set.examples:
        judge_input = example.judge_input
        if judge_config["response_only"]:
            judge_input = remove_context(judge_input)
        example_rows, truncated_fields = student.build_rows(judge_input, example.teacher_scores)
        rows += example_rows
        for field_name in truncated_fields:
            context.counters.add(DistillationCounter.STUDENT_TRUNCATIONS, detail=field_name)
    student.prepare(rows, context.cache)

    args = copy(args)
    args.push_to_hub = False
    return run_training(
        partial(DistillationTrainer, student, temperature),
        rows,
        student.initial_model,
        args,
        model_args,
        context.output,
        extra_files={JUDGE_CONFIG_NAME: judge_config},
        dependencies={"layers": student.layer_indices, "temperature": temperature},
    )


def save_threshold(model_directory: Path, judge_config: DistilledJudgeConfig, threshold: float) -> None:
    """Complete judge.json, on rank 0. An equal file is not rewritten, as that would invalidate caches."""
    path = model_directory / JUDGE_CONFIG_NAME
    content = {**judge_config, "threshold": threshold}
    if is_main_process() and read_json(path) != content:
        write_json(path, content)
