"""The stages of an export: merge, save, reload, verify and publish."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedModel

from alignment.export.merging import convert_parameters, merge_adapter
from alignment.export.model_card import ExportRecord, render_model_card
from alignment.export.serving_files import configure_generation, copy_pretrained_files, save_tokenizer
from alignment.export.source import find_pretrained_model, open_policy
from alignment.export.staging import clear_directory, stage_directory, validate_destination
from alignment.export.verification import (
    Verification,
    compare_logprobs,
    compute_token_logprobs,
    encode_probes,
    is_within_tolerance,
)
from alignment.report.console import print_text
from alignment.storage.output_directory import TRAINING_RECORD_FILE
from alignment.training.memory_plan import format_gigabytes
from reward.errors import InputError
from reward.models.adapters import load_adapter
from reward.models.checkpoints import Checkpoint
from reward.models.device import DTYPES, free_memory
from reward.models.shapes import count_parameters
from reward.models.template import ChatTemplate
from reward.storage.atomic_io import write_json, write_text

EXPORT_FORMAT_VERSION = 1
EXPORT_RECORD_FILE = "export.json"
MODEL_CARD_FILE = "README.md"
DEFAULT_TOLERANCE = 0.02


def export_policy(
    run: Path, output_directory: Path, dtype: str = "auto", tolerance: float = DEFAULT_TOLERANCE
) -> ExportRecord:
    """Write a run's policy as a model directory that needs neither PEFT nor this package.

    Args:
        run: The output directory of `dpo` or `grpo`, or a model directory within it.
        output_directory: The directory to create. It appears only when it is complete and verified.
        dtype: A key of `DTYPES`, or "auto": the checkpoint's dtype if that passes verification, else float32.
        tolerance: The largest accepted mean error of a token's log-probability, in nats.

    Returns:
        The content of `export.json`.

    Raises:
        InputError: If `run` has no policy, `output_directory` has content, the model exceeds the RAM, or
            verification fails.
    """
    validate_destination(output_directory)
    policy = open_policy(run)
    _validate_memory(policy)
    template = ChatTemplate(policy.tokenizer, policy.name)
    pretrained = _find_pretrained_files(policy)

    with stage_directory(output_directory) as directory:
        dtype_names = _list_dtype_names(policy, dtype)
        dtype_name, verification = _save_verified_model(policy, template, directory, dtype_names, tolerance)
        if pretrained:
            copy_pretrained_files(pretrained, directory)
        if (training_record_path := Path(policy.name, TRAINING_RECORD_FILE)).exists():
            shutil.copyfile(training_record_path, directory / TRAINING_RECORD_FILE)
        record = ExportRecord(
            format=EXPORT_FORMAT_VERSION,
            source=policy.identity,
            # A local path can contain a person's name.
            base_model=pretrained.name if pretrained and not Path(pretrained.name).is_dir() else None,
            dtype=dtype_name,
            has_system_role=template.has_system_role,
            verification=verification,
        )
        write_json(directory / EXPORT_RECORD_FILE, record)
        write_text(directory / MODEL_CARD_FILE, [render_model_card(record)])
    return record


def _validate_memory(policy: Checkpoint) -> None:
    required_bytes = count_parameters(policy) * torch.float32.itemsize
    total_bytes = psutil.virtual_memory().total
    if required_bytes > total_bytes:
        raise InputError(
            f"--run: {policy.name} needs {format_gigabytes(required_bytes)} of RAM in float32, and this "
            f"machine has {format_gigabytes(total_bytes)}. Export on a larger machine, which needs no GPU."
        )


def _find_pretrained_files(policy: Checkpoint) -> Checkpoint | None:
    """Return the pretrained model. Only a multimodal policy, which needs its processor, requires it."""
    pretrained = find_pretrained_model(policy)
    if pretrained is None and policy.config.get_text_config() is not policy.config:
        raise InputError(
            f"--run: {policy.name} is multimodal, and the model that has its processor files is unavailable. "
            "Correct `model_name_or_path` in the run's config.yaml."
        )
    return pretrained


def _list_dtype_names(policy: Checkpoint, dtype: str) -> list[str]:
    """Return the dtypes to try, narrowest first."""
    if dtype != "auto":
        return [dtype]
    stored_name = str(policy.config.dtype).removeprefix("torch.")
    return [stored_name, "float32"] if stored_name in ("bfloat16", "float16") else ["float32"]


def _save_verified_model(
    policy: Checkpoint, template: ChatTemplate, directory: Path, dtype_names: Sequence[str], tolerance: float
) -> tuple[str, Verification]:
    """Save the model in the first of `dtype_names` that passes verification."""
    for dtype_name in dtype_names:
        clear_directory(directory)
        trained_logprobs, base_logprobs = _save_model(policy, template, directory, DTYPES[dtype_name])
        free_memory()
        exported_logprobs = _score_saved_model(directory)
        free_memory()
        verification = compare_logprobs(exported_logprobs, trained_logprobs, base_logprobs, tolerance)
        comparison = (
            f"in {dtype_name}, token log-probabilities differ from the trained policy's by "
            f"{verification['mean_error']:.2g} nats on average (tolerance {verification['tolerance']:.2g})"
        )
        if is_within_tolerance(verification):
            print_text(f"Verified: {comparison}.")
            return dtype_name, verification
        print_text(f"Rejected: {comparison}.")
    remedy = "Serve the run's `model` directory." if dtype_name == "float32" else "Pass --dtype auto."
    raise InputError(f"Nothing was exported: {comparison}. {remedy}")


def _save_model(
    policy: Checkpoint, template: ChatTemplate, directory: Path, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Save the merged model. Return the token log-probabilities of the policy, and of an adapter's base."""
    probes = encode_probes(template)
    model = _load_unquantized(policy.base or policy)
    base_logprobs = None
    if policy.base:
        adapted_model = load_adapter(model, policy).eval()
        trained_logprobs = compute_token_logprobs(adapted_model, probes)
        with adapted_model.disable_adapter():
            base_logprobs = compute_token_logprobs(adapted_model, probes)
        model = merge_adapter(adapted_model)
    else:
        trained_logprobs = compute_token_logprobs(model, probes)

    convert_parameters(model, dtype)
    configure_generation(model, template)
    model.save_pretrained(directory)
    save_tokenizer(template.tokenizer, directory)
    return trained_logprobs, base_logprobs


def _load_unquantized(checkpoint: Checkpoint) -> PreTrainedModel:
    model = checkpoint.load(checkpoint.generative_class)
    if getattr(model, "is_quantized", False):
        raise InputError(
            f"--run: {checkpoint.name} is quantized, so merging would round away the training. Serve the "
            "run's `model` directory, or set `base_model_name_or_path` in its adapter_config.json to the "
            "unquantized model."
        )
    return model


def _score_saved_model(directory: Path) -> torch.Tensor:
    """Score the probes with the saved files alone, including the tokenizer and the chat template."""
    checkpoint = Checkpoint(directory, "float32", "cpu")
    probes = encode_probes(ChatTemplate(checkpoint.tokenizer, checkpoint.name))
    return compute_token_logprobs(checkpoint.load(checkpoint.generative_class), probes)
