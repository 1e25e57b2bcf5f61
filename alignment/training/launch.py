"""Checks of the training options, which run before any sampling or judging."""

from collections.abc import Sequence
from importlib.util import find_spec

from transformers import TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks
from trl import ModelConfig

from alignment.config.arguments import RewardArguments
from alignment.report.console import print_text
from alignment.scoring.scorer import Scorer
from alignment.training.memory_check import validate_memory
from alignment.training.runner import load_initial_policy
from reward import MixedReward
from reward.contract import RewardFunction, TrlReward
from reward.data import Query
from reward.errors import InputError
from reward.models.protocol import Generation
from reward.models.template import ChatTemplate

PROBE_TEXT = "This is a short example."
PROBE_CHECKLIST = [{"criterion": "The response is helpful.", "label": "Essential"}]


def validate_launch(
    args: TrainingArguments, model_args: ModelConfig, reward_args: RewardArguments | None = None
) -> None:
    """Raise the errors that would otherwise follow the sampling and judging, when the trainer is built.

    Args:
        args: The trainer's options.
        model_args: The model and PEFT options.
        reward_args: The options of a reward that scores during training.

    Raises:
        InputError: If an option needs a package that is not installed, or the policy cannot fit on a GPU.
    """
    _validate_trackers(args)
    _validate_packages(args, model_args)
    if not args.use_cpu:
        validate_memory(load_initial_policy(model_args).checkpoint, args, model_args, reward_args)
    if args.n_gpu > 1:
        print_text(
            f"Training uses 1 of the {args.n_gpu} visible GPUs. To use all of them, run `accelerate launch "
            f"--num_processes {args.n_gpu} -m alignment` with the same command and flags."
        )


def validate_reward(reward: RewardFunction, queries: Sequence[Query], template: ChatTemplate) -> None:
    """Call each of the user's own reward functions once, so that its errors precede the sampling.

    Args:
        reward: The run's reward. The package's own rewards are not called.
        queries: The training queries. The first, with its columns, is scored.
        template: The policy's chat template, which gives the `completion_ids`.

    Raises:
        InputError: If a function needs a missing column, or does not return one value per completion.
    """
    if isinstance(reward, MixedReward):
        for component in reward.rewards:
            validate_reward(component, queries, template)
    if isinstance(reward, TrlReward) or not queries:
        return
    row = {**queries[0].columns, **queries[0].to_dict(), "checklist": PROBE_CHECKLIST, "profile": PROBE_TEXT}
    completion = Generation(PROBE_TEXT, finished=True, token_ids=template.encode_answer(PROBE_TEXT))
    scorer = Scorer(reward)
    [task] = scorer.build_tasks([row])
    assert task is not None
    scorer.score([(task, completion)])


def _validate_trackers(args: TrainingArguments) -> None:
    for name in args.report_to:
        try:
            for callback_class in get_reporting_integration_callbacks([name]):
                callback_class()
        except (ImportError, RuntimeError, ValueError) as error:
            raise InputError(f"--report_to {name} cannot be used: {error}") from None


def _validate_packages(args: TrainingArguments, model_args: ModelConfig) -> None:
    requirements = [
        ("--use_vllm", getattr(args, "use_vllm", False), "vllm"),
        ("--use_liger_kernel", args.use_liger_kernel, "liger_kernel"),
        ("--load_in_4bit", model_args.load_in_4bit, "bitsandbytes"),
        ("--load_in_8bit", model_args.load_in_8bit, "bitsandbytes"),
        (f"--optim {args.optim.value}", args.optim.value.startswith("paged_"), "bitsandbytes"),
    ]
    for flag, is_set, package in requirements:
        if is_set and not find_spec(package):
            raise InputError(
                f"{flag} needs a missing package. Run `pip install {package}`, or remove the flag."
            )
