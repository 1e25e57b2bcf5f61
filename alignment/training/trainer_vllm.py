"""Selection and sizing of TRL's colocated vLLM mode, for GRPO and RLOO."""

from collections.abc import Collection
from dataclasses import replace
from importlib.util import find_spec
from math import ceil

from trl import GRPOConfig, ModelConfig, RLOOConfig

from alignment.config.arguments import RewardArguments
from alignment.config.generation_backend import limit_to_context
from alignment.training.memory_check import describe_training_run
from alignment.training.memory_plan import compute_colocated_engine_bytes, plan_memory
from reward.models.checkpoints import Checkpoint
from reward.models.device import get_gpu_memory
from reward.models.shapes import read_model_shape


def can_colocate_vllm(
    policy: Checkpoint, args: GRPOConfig | RLOOConfig, model_args: ModelConfig, reward_args: RewardArguments
) -> bool:
    """Return whether the trainer can import vLLM, and its engine fits beside the policy and the reward.

    Args:
        policy: The initial policy.
        args: The trainer's options.
        model_args: The model and PEFT options.
        reward_args: The reward options.
    """
    gpu_bytes = get_gpu_memory(policy.device)
    if gpu_bytes is None or not find_spec("vllm") or args.vllm_mode != "colocate":
        return False
    workload = describe_training_run(policy, args, model_args, reward_args)
    assert workload.training is not None
    # TRL sends unquantized weights to the engine.
    if workload.training.shape.is_quantized or model_args.load_in_4bit or model_args.load_in_8bit:
        return False
    training = replace(workload.training, uses_colocated_vllm=True)
    training_stage = plan_memory(replace(workload, training=training), gpu_bytes)[-1]
    return training_stage.expected_bytes <= gpu_bytes


def size_colocated_engine(
    policy: Checkpoint, args: GRPOConfig | RLOOConfig, max_prompt_tokens: int, given_options: Collection[str]
) -> None:
    """Replace TRL's defaults, 30% of the GPU and the model's whole context, with what the run needs.

    Args:
        policy: The initial policy.
        args: The trainer's options. They are modified in place if they select the colocated mode.
        max_prompt_tokens: The length of the longest prompt.
        given_options: The names of the options that the user set, which are kept.
    """
    gpu_bytes = get_gpu_memory(policy.device)
    if gpu_bytes is None or not args.use_vllm or args.vllm_mode != "colocate":
        return
    sequence_length = limit_to_context(max_prompt_tokens + args.max_completion_length, policy)
    args.vllm_max_model_length = args.vllm_max_model_length or sequence_length
    if "vllm_gpu_memory_utilization" not in given_options and args.vllm_tensor_parallel_size == 1:
        shape = read_model_shape(policy)
        engine_bytes = compute_colocated_engine_bytes(shape, args.vllm_max_model_length, gpu_bytes)
        args.vllm_gpu_memory_utilization = min(1.0, ceil(100 * engine_bytes / gpu_bytes) / 100)
