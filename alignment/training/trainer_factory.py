"""Construction of a TRL trainer: its dataset, its model and its adapter."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from pathlib import Path

import torch
from datasets import Dataset, load_from_disk
from peft import PeftConfig, PeftModel
from transformers import Trainer, TrainingArguments
from transformers.integrations import is_deepspeed_zero3_enabled
from trl import ModelConfig, get_peft_config, get_quantization_config
from trl.trainer.utils import create_model_from_path

from alignment.run.distributed import is_main_process
from alignment.tracking.session import list_other_integrations
from alignment.training.prefix_sharing import enable_prefix_sharing
from alignment.training.trainer_compat import disable_data_parallel, renew_deepspeed_state
from alignment.training.trl_compat import expose_text_backbone
from alignment.training.warmup import SingleStepWarmupCallback
from reward.checklist.judges import EntailmentJudge
from reward.models.adapters import load_adapter
from reward.models.checkpoints import Checkpoint
from reward.models.device import DTYPES, get_default_device, get_default_dtype, get_kernel_kwargs
from reward.models.token_counter import count_input_tokens
from reward.models.transformers_model import TransformersModel

# The parts of a multimodal model that text never reaches, whose adapters would get no gradient, and Llama 4's
# router, a linear layer that returns a tuple.
EXCLUDED_MODULE_PATTERN = r".*(vision|visual|audio|multi_modal_projector).*|.*\.router"

# What a training starts from: a language model, or the NLI student of `train-judge`.
type InitialModel = TransformersModel | EntailmentJudge


def build_trainer(
    trainer_class: Callable[..., Trainer],
    rows: Sequence[Mapping[str, object]],
    initial_policy: InitialModel,
    args: TrainingArguments,
    model_args: ModelConfig,
    checkpoint_directory: Path,
) -> Trainer:
    """Build a trainer with prefix sharing enabled. Every rank must call this.

    Args:
        trainer_class: A TRL trainer class, or a `partial` of one.
        rows: The training dataset.
        initial_policy: The model to train. If it is an adapter, training continues on that adapter.
        args: The trainer's options. Not modified.
        model_args: The dtype, attention, quantization and PEFT options.
        checkpoint_directory: The trainer's `output_dir`.

    Returns:
        The trainer.
    """
    train_dataset = _share_dataset(rows, args, checkpoint_directory / "rows")
    args = copy(args)
    args.output_dir = str(checkpoint_directory)
    args.push_to_hub = False  # The trainer would upload its whole `output_dir`, including the dataset.
    args.report_to = list_other_integrations(args)
    disable_data_parallel(args)
    renew_deepspeed_state(args)

    base_checkpoint = initial_policy.checkpoint.base or initial_policy.checkpoint
    model_init_kwargs = _get_model_init_kwargs(args, model_args, base_checkpoint.revision)
    quantization_config = get_quantization_config(model_args)
    if initial_policy.checkpoint.base:
        args.model_init_kwargs = None
        if quantization_config:
            model_init_kwargs["quantization_config"] = quantization_config
        model_kwargs = {"model": _load_trainable_adapter(initial_policy.checkpoint, model_init_kwargs)}
    else:
        args.model_init_kwargs = model_init_kwargs
        model_kwargs = {
            "model": initial_policy.checkpoint.name,
            "peft_config": _build_peft_config(model_args, base_checkpoint),
            "quantization_config": quantization_config,
        }

    tokenizer = initial_policy.checkpoint.tokenizer
    trainer = trainer_class(
        args=args, train_dataset=train_dataset, processing_class=tokenizer, **model_kwargs
    )
    adapt_trainer_models(trainer)
    trainer.add_callback(SingleStepWarmupCallback())
    _enable_zero3_weight_gathering(trainer)
    return trainer


def adapt_trainer_models(trainer: Trainer) -> None:
    """Enable prefix sharing in a new trainer's policy, and let TRL compute a loss for every model family."""
    if trainer.model.can_generate():  # The NLI student of `train-judge` has no prompts to share.
        enable_prefix_sharing(trainer.model)
    for model in (trainer.model, getattr(trainer, "ref_model", None)):
        if model is not None:
            expose_text_backbone(model)
            count_input_tokens(getattr(model, "module", model))  # DeepSpeed and DDP wrap the reference model.


def build_dataset(rows: Sequence[Mapping[str, object]]) -> Dataset:
    """Build a dataset whose rows are unchanged. By default, Arrow gives all tool calls the same arguments."""
    return Dataset.from_list(list(rows), on_mixed_types="use_json")


def _load_trainable_adapter(adapter: Checkpoint, model_init_kwargs: dict[str, object]) -> PeftModel:
    """Load an adapter as TRL creates a new one: on the same class, and in the same dtype."""
    assert adapter.base is not None
    base_model = create_model_from_path(adapter.base.name, adapter.generative_class, **model_init_kwargs)
    # ZeRO-3 gathers its parameters in one dtype, so the adapter cannot be upcast to float32.
    is_upcast = not is_deepspeed_zero3_enabled() or "quantization_config" in model_init_kwargs
    return load_adapter(base_model, adapter, is_trainable=True, autocast_adapter_dtype=is_upcast)


def _share_dataset(rows: Sequence[Mapping[str, object]], args: TrainingArguments, directory: Path) -> Dataset:
    """Save the main process's rows, and load them on every rank.

    Ranks share precomputed reference log-probabilities through the dataset's directory.
    """
    if is_main_process():
        build_dataset(rows).save_to_disk(directory)
    args.distributed_state.wait_for_everyone()
    return load_from_disk(directory)


def _get_model_init_kwargs(
    args: TrainingArguments, model_args: ModelConfig, revision: str | None
) -> dict[str, object]:
    # Full fine-tuning keeps the weights in float32, because small updates would round to zero in bfloat16.
    default_dtype = torch.float32
    if model_args.use_peft and (args.bf16 or args.fp16):
        default_dtype = get_default_dtype(get_default_device())
    return {
        "revision": revision,
        "attn_implementation": model_args.attn_implementation,
        "dtype": DTYPES.get(model_args.dtype, default_dtype),
        "device_map": None,
        **get_kernel_kwargs(),
        **(args.model_init_kwargs or {}),
    }


def _build_peft_config(model_args: ModelConfig, base: Checkpoint) -> PeftConfig | None:
    peft_config = get_peft_config(model_args)
    if peft_config is None:
        return None
    peft_config.revision = None if base.revision == "main" else base.revision
    if base.config.get_text_config() is not base.config or base.config.model_type == "llama4_text":
        peft_config.exclude_modules = EXCLUDED_MODULE_PATTERN
    # The command line gives a list, and PEFT recognizes this shorthand only as a string.
    if set(peft_config.target_modules or ()) == {"all-linear"}:
        peft_config.target_modules = "all-linear"
    return peft_config


def _enable_zero3_weight_gathering(trainer: Trainer) -> None:
    """Make ZeRO-3 save a complete model instead of shards."""
    if not trainer.is_deepspeed_enabled:
        return
    plugin = trainer.accelerator.state.deepspeed_plugin
    if plugin.zero_stage == 3:
        plugin.deepspeed_config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
