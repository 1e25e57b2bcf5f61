"""Runs a TRL trainer resumably, and leaves a complete model directory that contains no personal text."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

from accelerate.utils import broadcast_object_list
from transformers import Trainer, TrainingArguments
from trl import ModelConfig

from alignment.report.console import print_text
from alignment.run.distributed import is_main_process
from alignment.run.usage import Stage, measure_stage
from alignment.storage.output_directory import (
    CHECKPOINTS_DIRECTORY,
    TRAINING_RECORD_FILE,
    OutputDirectory,
)
from alignment.tracking.session import get_tracking_session
from alignment.training.publishing import publish_model, upload_model
from alignment.training.record import (
    TrainingRecord,
    compute_training_key,
    list_rank_overrides,
    read_training_record,
)
from alignment.training.resumption import (
    SavedCheckpoint,
    find_last_checkpoint,
    get_checkpoint_directory,
    is_training_finished,
    resume_from_weights,
)
from alignment.training.trainer_factory import InitialModel, build_trainer
from reward.errors import InputError
from reward.models.device import free_memory
from reward.models.loading import get_model_path
from reward.models.transformers_model import TransformersModel


def load_initial_policy(model_args: ModelConfig, weights_directory: Path | None = None) -> TransformersModel:
    """Return the model that training starts from. Its weights load on first use.

    Args:
        model_args: The model's name, revision and dtype.
        weights_directory: The result of an earlier round, which replaces `model_name_or_path`.

    Returns:
        The model.

    Raises:
        InputError: If the model is an adapter and `use_peft` is false.
    """
    name = weights_directory or get_model_path(model_args.model_name_or_path)
    if Path(name).is_dir():
        # An adapter records this as its base model, so it must be valid in any working directory.
        name = Path(name).resolve()
    revision = None if weights_directory else model_args.model_revision
    policy = TransformersModel(name, model_args.dtype, revision=revision, cache_tokens=None)
    if policy.checkpoint.base and not model_args.use_peft:
        raise InputError(
            f"--model_name_or_path {policy.name} is an adapter, but --use_peft is false. "
            "Pass --use_peft to continue training it, or merge it into its base model first."
        )
    return policy


@measure_stage(Stage.TRAINING)
def run_training(
    trainer_class: Callable[..., Trainer],
    rows: Sequence[Mapping[str, object]],
    initial_policy: InitialModel,
    args: TrainingArguments,
    model_args: ModelConfig,
    output: OutputDirectory,
    *,
    model_directory: Path | None = None,
    extra_files: Mapping[str, object] | None = None,
    dependencies: object = None,
) -> TrainingRecord:
    """Train a model, unless `model_directory` already holds one with the same training key.

    An interrupted run resumes from its last complete checkpoint, on any number of ranks. Every rank
    must call this.

    Args:
        trainer_class: A TRL trainer class, or a `partial` of one.
        rows: The training dataset.
        initial_policy: The result of `load_initial_policy`.
        args: The trainer's options. With `push_to_hub`, `output.model` is uploaded.
        model_args: The model and PEFT options.
        output: The run's output directory.
        model_directory: Where to save the model. Defaults to `output.model`.
        extra_files: JSON values to save with the weights, by file name.
        dependencies: A JSON value for anything else that affects the weights, such as the reward.

    Returns:
        The record that is saved with the weights.
    """
    model_directory = model_directory or output.model

    @cache
    def compute_keys(world_size: int) -> list[str]:
        inputs = (initial_policy.fingerprint, rows, args, model_args, extra_files, dependencies)
        overrides = list_rank_overrides(args, world_size)
        return [compute_training_key(*inputs, option_values) for option_values in overrides]

    checkpoint_root = output.path / CHECKPOINTS_DIRECTORY
    [key] = compute_keys(args.world_size)
    is_trained = is_training_finished(model_directory, compute_keys, args.world_size)
    checkpoint = find_last_checkpoint(checkpoint_root, compute_keys, args)
    # Ranks can have different rows, if a judgment failed on one and succeeded on another. Rank 0 decides.
    key, is_trained, checkpoint = broadcast_object_list([key, is_trained, checkpoint])

    tracking = get_tracking_session()
    if not is_trained:
        checkpoint_directory = get_checkpoint_directory(checkpoint_root, key, args.world_size)
        staging_directory = checkpoint_directory / "model"
        trainer = build_trainer(trainer_class, rows, initial_policy, args, model_args, checkpoint_directory)
        trainer.add_callback(tracking)
        _train_from_checkpoint(trainer, checkpoint)
        trainer.save_model(str(staging_directory))
        if is_main_process():
            state = trainer.state
            record = TrainingRecord(
                key=key,
                steps=state.global_step,
                log=state.log_history,
                world_size=args.world_size,
            )
            if isinstance(initial_policy, TransformersModel):
                record["has_system_role"] = initial_policy.template.has_system_role
            json_files = {**(extra_files or {}), TRAINING_RECORD_FILE: record}
            publish_model(staging_directory, model_directory, output, json_files)
        key_directories = {checkpoint_directory.parent}
        if checkpoint:
            key_directories.add(checkpoint.path.parents[1])
        _clean_up_training(trainer, key_directories)
        del trainer
        free_memory()

    if args.push_to_hub and model_directory == output.model and is_main_process():
        upload_model(output, args)
    record = read_training_record(model_directory)
    tracking.add_finished_steps(record["steps"])
    return record


def _train_from_checkpoint(trainer: Trainer, checkpoint: SavedCheckpoint | None) -> None:
    if trainer.args.resume_from_checkpoint or checkpoint is None:
        trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
        return
    print_text(f"Training resumes from {checkpoint.path}.")
    if checkpoint.world_size == trainer.args.world_size:
        trainer.train(resume_from_checkpoint=str(checkpoint.path))
    else:
        resume_from_weights(trainer, checkpoint.path)


def _clean_up_training(trainer: Trainer, checkpoint_directories: Iterable[Path]) -> None:
    """Wait for every rank, then delete the checkpoints and the accelerator's references to the model."""
    trainer.accelerator.wait_for_everyone()
    if is_main_process():
        for directory in checkpoint_directories:
            shutil.rmtree(directory)
    trainer.accelerator.free_memory()
