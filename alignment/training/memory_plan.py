"""The GPU memory of each stage of a run, as a pure function of the models' shapes and the GPU's size."""

from collections.abc import Sequence
from dataclasses import dataclass

from reward.models.device import DeviceMemory
from reward.models.memory_budget import ENGINE_OVERHEAD_BYTES, plan_shared_engine
from reward.models.shapes import ModelShape

BYTES_PER_GB = 1e9
HALF_PRECISION_BYTES = 2
# Float32 logits and their gradient.
LOGIT_BYTES = 8
# A profile and a query. `max_prompt_tokens` is only an upper limit.
TYPICAL_PROMPT_TOKENS = 1024
# The context of a judge or a writer.
REWARD_CONTEXT_TOKENS = 8192
# The CUDA context, and the activations of one forward pass.
RUNTIME_BYTES = 2_000_000_000
QUALITY_FLOOR_BYTES = 1_000_000_000

WRITING_STAGE = "Writing checklists"
SAMPLING_STAGE = "Sampling"
SCORING_STAGE = "Scoring"
TRAINING_STAGE = "Training"


@dataclass(frozen=True)
class ModelUse:
    """A model that a stage holds for inference.

    Attributes:
        role: Such as "judge" or "expert".
        shape: The model's sizes.
        uses_vllm: Whether it runs in a vLLM engine.
    """

    role: str
    shape: ModelShape
    uses_vllm: bool = False


@dataclass(frozen=True)
class TrainingSetup:
    """The trainer of a run, on one rank. The defaults are those of `dpo` with the `gpu` preset.

    Attributes:
        shape: The model that is trained.
        bytes_per_parameter: The weights, gradients and optimizer state on this rank, per model parameter.
        sequences_per_step: The sequences in one forward pass. A DPO pair has two.
        is_online: Whether the reward scores during training.
        sequences_per_generation: The sequences that the trainer samples at once with transformers.
        uses_colocated_vllm: Whether the trainer samples with TRL's vLLM engine on the same GPU.
    """

    shape: ModelShape
    bytes_per_parameter: float = HALF_PRECISION_BYTES
    sequences_per_step: int = 4
    is_online: bool = False
    sequences_per_generation: int = 0
    uses_colocated_vllm: bool = False


@dataclass(frozen=True)
class Workload:
    """The models of a run that are on this rank's GPU. A served model is not one of them.

    Attributes:
        writer_models: The models that write profiles and checklists.
        reward_models: The models that score a response against a given checklist.
        sampler: The model that samples outside the trainer.
        training: The trainer.
        has_quality_floor: Whether scoring also loads the small models of the quality floor.
        prompt_tokens: The length of a typical prompt.
        completion_tokens: The maximum length of a completion.
    """

    writer_models: Sequence[ModelUse] = ()
    reward_models: Sequence[ModelUse] = ()
    sampler: ModelUse | None = None
    training: TrainingSetup | None = None
    has_quality_floor: bool = False
    prompt_tokens: int = TYPICAL_PROMPT_TOKENS
    completion_tokens: int = 512


@dataclass(frozen=True)
class Allocation:
    """A part of a stage's memory.

    Attributes:
        label: What it holds.
        byte_count: Its size.
        is_required: True if the stage certainly needs this much, and False for an estimate.
    """

    label: str
    byte_count: float
    is_required: bool = False


@dataclass(frozen=True)
class StagePlan:
    """What one stage holds at once. `ModelMemoryManager` frees it before the next stage.

    Attributes:
        name: One of the `*_STAGE` constants.
        allocations: The parts of its memory.
    """

    name: str
    allocations: Sequence[Allocation]

    @property
    def minimum_bytes(self) -> float:
        """A lower bound: the stage cannot run on a smaller GPU."""
        return sum(allocation.byte_count for allocation in self.allocations if allocation.is_required)

    @property
    def expected_bytes(self) -> float:
        """The estimated peak. Sampling uses more where more is free."""
        return sum(allocation.byte_count for allocation in self.allocations)

    def format_allocations(self) -> str:
        """List the allocations with their sizes in GB."""
        return ", ".join(f"{item.label} {format_gigabytes(item.byte_count)}" for item in self.allocations)


def format_gigabytes(byte_count: float) -> str:
    """Format a size in decimal gigabytes, such as "16.4 GB"."""
    return f"{byte_count / BYTES_PER_GB:.1f} GB"


def plan_memory(workload: Workload, gpu_bytes: int) -> list[StagePlan]:
    """Plan the memory of each stage.

    Args:
        workload: The run's models and trainer.
        gpu_bytes: The total memory of one GPU. A vLLM engine's KV cache depends on it.

    Returns:
        The stages that hold a model on the GPU, in the order in which they run.
    """
    sequence_tokens = workload.prompt_tokens + workload.completion_tokens
    reward_allocations = _plan_models(workload.reward_models, REWARD_CONTEXT_TOKENS, gpu_bytes)
    if workload.has_quality_floor:
        reward_allocations.append(Allocation("quality floor", QUALITY_FLOOR_BYTES))
    allocations_by_stage = {
        WRITING_STAGE: _plan_models(workload.writer_models, REWARD_CONTEXT_TOKENS, gpu_bytes),
        SAMPLING_STAGE: _plan_sampler(workload.sampler, sequence_tokens),
        SCORING_STAGE: reward_allocations + _plan_resident_writers(workload, gpu_bytes),
    }
    if workload.training:
        allocations = _plan_trainer(workload.training, workload, gpu_bytes)
        if workload.training.is_online:
            allocations += reward_allocations
        allocations_by_stage[TRAINING_STAGE] = allocations

    stages = []
    for name, allocations in allocations_by_stage.items():
        if allocations:
            stages.append(StagePlan(name, [*allocations, Allocation("runtime", RUNTIME_BYTES)]))
    return stages


def compute_colocated_engine_bytes(shape: ModelShape, sequence_tokens: int, gpu_bytes: int) -> int:
    """Return the memory of a vLLM engine that shares an otherwise empty GPU of `gpu_bytes`."""
    return plan_shared_engine(shape, sequence_tokens, DeviceMemory(gpu_bytes, gpu_bytes)).total_bytes


def _plan_models(models: Sequence[ModelUse], context_tokens: int, gpu_bytes: int) -> list[Allocation]:
    allocations = []
    for model in models:
        shape = model.shape
        allocations.append(Allocation(f"{model.role} {shape.name}", shape.weight_bytes, is_required=True))
        if model.uses_vllm:
            engine_bytes = compute_colocated_engine_bytes(shape, context_tokens, gpu_bytes)
            allocations.append(Allocation("its vLLM engine", engine_bytes - shape.weight_bytes))
    # Models in this process run one at a time, so they need one KV cache between them.
    token_sizes = [model.shape.kv_bytes_per_token for model in models if not model.uses_vllm]
    if token_sizes:
        allocations.append(Allocation("KV cache", context_tokens * max(token_sizes)))
    return allocations


def _plan_resident_writers(workload: Workload, gpu_bytes: int) -> list[Allocation]:
    """Plan the writers that stay loaded while responses are scored, unless sampling has released them."""
    loaded_models = {(model.shape, model.uses_vllm) for model in workload.reward_models}
    allocations = []
    for model in workload.writer_models:
        if workload.reward_models and (model.shape, model.uses_vllm) not in loaded_models:
            byte_count = model.shape.weight_bytes
            if model.uses_vllm:
                byte_count = compute_colocated_engine_bytes(model.shape, REWARD_CONTEXT_TOKENS, gpu_bytes)
            allocations.append(Allocation(f"{model.role} {model.shape.name}", byte_count))
    return allocations


def _plan_sampler(sampler: ModelUse | None, sequence_tokens: int) -> list[Allocation]:
    if sampler is None:
        return []
    shape = sampler.shape
    allocations = [
        Allocation(f"{sampler.role} {shape.name}", shape.weight_bytes, is_required=True),
        Allocation("KV cache of one sequence", sequence_tokens * shape.kv_bytes_per_token),
    ]
    if sampler.uses_vllm:
        allocations.append(Allocation("its vLLM engine", ENGINE_OVERHEAD_BYTES))
    return allocations


def _plan_trainer(training: TrainingSetup, workload: Workload, gpu_bytes: int) -> list[Allocation]:
    shape = training.shape
    sequence_tokens = workload.prompt_tokens + workload.completion_tokens
    # Gradient checkpointing keeps the input of each layer. Only a completion's tokens have logits.
    checkpoint_bytes = sequence_tokens * shape.layer_count * shape.hidden_size * HALF_PRECISION_BYTES
    logit_bytes = workload.completion_tokens * shape.vocab_size * LOGIT_BYTES
    allocations = [
        Allocation(
            f"weights and optimizer of {shape.name}",
            shape.parameter_count * training.bytes_per_parameter,
            is_required=True,
        ),
        Allocation("activations", training.sequences_per_step * (checkpoint_bytes + logit_bytes)),
    ]
    if training.uses_colocated_vllm:
        engine = ModelUse("vLLM copy of", shape, uses_vllm=True)
        allocations += _plan_models([engine], sequence_tokens, gpu_bytes)
    elif training.sequences_per_generation:
        cache_tokens = training.sequences_per_generation * sequence_tokens
        allocations.append(Allocation("KV cache of the policy", cache_tokens * shape.kv_bytes_per_token))
    return allocations
