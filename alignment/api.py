"""The Python API: best-of-N, refinement, online training and evaluation of a policy with a reward.

Profiles and checklists come from the `ChecklistReward` that is passed as `checklists` or is contained in
`reward`. Without one, they come from the `profile` and `checklist` columns of the rows.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from alignment.api_arguments import (
    SamplingOptions,
    check_feedback_mode,
    check_integer,
    check_model,
    check_policies,
    check_rewards,
    check_trainer_options,
    collect_rows,
    parse_sampling_options,
)
from alignment.evaluation.comparison import build_eval_examples, run_policies
from alignment.evaluation.metrics import summarize_policies
from alignment.evaluation.policies import Policy, PrecomputedPolicy, SamplingPolicy
from alignment.evaluation.results import PolicySummary
from alignment.inference.best_of_n import run_best_of_n
from alignment.inference.refinement import FeedbackMode, check_checklist_feedback, refine_drafts
from alignment.inference.results import BestOfNResult, RefinementResult
from alignment.inference.sampler import Sampler
from alignment.run.resources import RunResources
from alignment.scoring.scorer import Scorer, Task
from reward import ChecklistReward
from reward.checklist.reward import NO_CHECKLIST_FAILURE
from reward.contract import RewardFunction, Row, parse_rows
from reward.data.fields import parse_response
from reward.errors import InputError
from reward.functions import get_reward_name
from reward.models.loading import load_model
from reward.models.protocol import LanguageModel

Model = str | Path | LanguageModel


def best_of_n(
    policy: Model,
    reward: RewardFunction,
    rows: Iterable[Row],
    n: int = 8,
    checklists: ChecklistReward | None = None,
    **sampling: Any,
) -> list[BestOfNResult]:
    """Sample `n` completions for each row and select the one with the highest reward.

    Args:
        policy: A model name, a model or run directory, `vllm:NAME`, a server URL or a `LanguageModel`.
        reward: A TRL-style reward function: `(prompts, completions, **columns)` to a float or None for each.
        rows: Mappings with a `prompt` (a string or a list of messages) and any columns that `reward` reads,
            such as `user_id`.
        n: Number of candidates per row.
        checklists: Writes the profiles and checklists. The default is the `ChecklistReward` in `reward`.
        **sampling: `seed` (default 42), `temperature` (0.8), `top_k` (50), `max_new_tokens` (512) and
            `max_prompt_tokens` (4096).

    Returns:
        One dict per row, in order, with the row's columns, its `profile` and `checklist`, the best
        `response`, its `reward`, and all `candidates`. `response` and `reward` are None if all `n` judgments
        failed, and `failure` then has the cause.

    Raises:
        InputError: If an argument is invalid, or a row is invalid, has no checklist or has
            a prompt that is too long.
        JudgmentError: If the reward's failure rate exceeds its `max_failure_rate`, or a server fails to
            return a completion.

    Example:
        ```python
        from alignment import best_of_n, sample
        from reward import ChecklistReward

        policy = "HuggingFaceTB/SmolLM2-135M-Instruct"
        reward = ChecklistReward("MoritzLaurer/deberta-v3-base-zeroshot-v2.0", history=sample.VOTES)
        rows = [{"user_id": "likes-lists", "prompt": "How do I brew green tea?"}]
        [result] = best_of_n(policy, reward, rows, n=4, max_new_tokens=96)
        print(result["response"], result["reward"])
        ```
    """
    check_model("policy", policy)
    check_rewards(reward, checklists)
    check_integer("n", n, minimum=1)
    sampling_options = parse_sampling_options(sampling)
    rows = collect_rows(rows)

    resources = RunResources()
    scorer = Scorer(reward, checklists, resources)
    sampler = _create_sampler(policy, sampling_options, resources)
    with resources.memory:
        tasks = _build_tasks(rows, scorer, sampler)
        return run_best_of_n(tasks, sampler, scorer, int(n))


def refine(
    policy: Model,
    reward: RewardFunction,
    rows: Iterable[Row],
    rounds: int = 2,
    feedback: FeedbackMode = "missed",
    checklists: ChecklistReward | None = None,
    **sampling: Any,
) -> list[RefinementResult]:
    """Sample a draft for each row and rewrite it with the checklist as feedback.

    Args:
        policy: A model name, a model or run directory, `vllm:NAME`, a server URL or a `LanguageModel`.
        reward: A TRL-style reward function, which selects between a draft and its rewrites.
        rows: Mappings with a `prompt` and any columns that `reward` reads, such as `user_id`.
        rounds: Maximum number of rewrites per row. Ignored if `feedback` is "paper".
        feedback: With "missed", the feedback lists only the unmet criteria, and a rewrite is accepted only if
            its reward is higher and it does not echo the feedback. With "paper", the feedback is the whole
            checklist, and the single rewrite is always accepted.
        checklists: Provides the feedback. Required if `reward` contains no `ChecklistReward`.
        **sampling: The sampling options of `best_of_n`.

    Returns:
        One dict per row, in order, with the row's columns, its `profile` and `checklist`, the `draft`, all
        `rewrites`, and the selected `response` with its `reward` and its `missed` criteria.

    Raises:
        InputError: If there is no `ChecklistReward`, an argument is invalid, or a row is invalid,
            has no checklist or has a prompt that is too long.
        JudgmentError: If the reward's failure rate exceeds its `max_failure_rate`, or a server fails to
            return a completion.

    Example:
        ```python
        from alignment import refine, sample
        from reward import ChecklistReward

        policy = "HuggingFaceTB/SmolLM2-135M-Instruct"
        reward = ChecklistReward("MoritzLaurer/deberta-v3-base-zeroshot-v2.0", history=sample.VOTES)
        rows = [{"user_id": "likes-lists", "prompt": "How do I brew green tea?"}]
        [result] = refine(policy, reward, rows, rounds=2, max_new_tokens=96)
        print(result["draft"]["reward"], result["reward"], result["missed"])
        ```
    """
    check_model("policy", policy)
    check_rewards(reward, checklists)
    check_integer("rounds", rounds, minimum=1)
    check_feedback_mode(feedback)
    sampling_options = parse_sampling_options(sampling)
    rows = collect_rows(rows)

    resources = RunResources()
    scorer = Scorer(reward, checklists, resources)
    check_checklist_feedback(scorer)
    sampler = _create_sampler(policy, sampling_options, resources)
    with resources.memory:
        tasks = _build_tasks(rows, scorer, sampler)
        return refine_drafts(tasks, sampler, scorer, rounds, feedback)


def grpo_trainer(
    model: str | Path,
    reward: RewardFunction,
    rows: Iterable[Row],
    args: Any,
    checklists: ChecklistReward | None = None,
    **trainer_options: Any,
) -> Any:
    """Create a TRL GRPO or RLOO trainer whose prompts contain each user's profile.

    All checklists are written by this call, so none is written during training.

    Args:
        model: The name or directory of the initial policy.
        reward: A TRL-style reward function.
        rows: Mappings with a `prompt` and any columns that `reward` reads, such as `user_id`.
        args: A `trl.GRPOConfig` or a `trl.RLOOConfig`. Its type selects the trainer.
        checklists: Writes the profiles and checklists. The default is the `ChecklistReward` in `reward`.
        **trainer_options: Passed to the trainer's constructor, for example `peft_config` or `callbacks`.

    Returns:
        An instance of `trl.GRPOTrainer` or `trl.RLOOTrainer`. Call its `train` method to start training.

    Raises:
        InputError: If an argument or a row is invalid, `args.remove_unused_columns` is true, or a row has no
            checklist.

    Example:
        ```python
        from trl import GRPOConfig

        from alignment import grpo_trainer, sample
        from reward import ChecklistReward

        policy = "HuggingFaceTB/SmolLM2-135M-Instruct"
        reward = ChecklistReward("MoritzLaurer/deberta-v3-base-zeroshot-v2.0", history=sample.VOTES)
        rows = [{"user_id": "likes-lists", "prompt": "How do I brew green tea?"}]
        args = GRPOConfig("runs/grpo-api", max_completion_length=96, max_steps=10)
        trainer = grpo_trainer(policy, reward, rows, args)
        trainer.train()
        ```
    """
    # Deferred: these are slow to import, and the other functions do not need them.
    from trl import GRPOConfig, RLOOConfig

    from alignment.training.grpo import build_training_rows, select_trainer_class
    from alignment.training.trainer_factory import adapt_trainer_models, build_dataset
    from reward.models.transformers_model import TransformersModel

    if not isinstance(model, str | Path):
        raise InputError(f"`model` must be a model name or a directory, got {type(model).__name__}.")
    if not isinstance(args, GRPOConfig | RLOOConfig):
        raise InputError(
            f"`args` must be a `trl.GRPOConfig` or a `trl.RLOOConfig`, got {type(args).__name__}."
        )
    check_rewards(reward, checklists)
    trainer_class = select_trainer_class(args)
    check_trainer_options(trainer_options, trainer_class)
    rows = collect_rows(rows)
    if not rows:
        raise InputError("`rows` is empty. Pass at least one training prompt.")

    scorer = Scorer(reward, checklists)
    initial_policy = TransformersModel(model)
    tasks = _build_tasks(rows, scorer)
    dataset = build_dataset(build_training_rows(tasks, scorer, initial_policy.template))
    trainer = trainer_class(initial_policy.name, reward, args=args, train_dataset=dataset, **trainer_options)
    adapt_trainer_models(trainer)
    return trainer


def evaluate_policies(
    policies: Mapping[str, Model | Sequence[str]],
    reward: RewardFunction,
    rows: Iterable[Row],
    samples: int = 1,
    checklists: ChecklistReward | None = None,
    **sampling: Any,
) -> dict[str, PolicySummary]:
    """Compare policies with a baseline on the same prompts.

    If the `ChecklistReward` has a `history`, each model also completes the prompts with a contrast user's
    profile and with no profile. A prompt that is too long for a model is excluded from that model's results.

    Args:
        policies: The policies, by name. The first is the baseline. Each is a model, as in `best_of_n`, or a
            list or tuple with one precomputed completion per row.
        reward: A TRL-style reward function.
        rows: Mappings with a `prompt`, any columns that `reward` reads, and optionally a `reference` response
            for ROUGE-L and METEOR.
        samples: Number of completions per row, model and condition.
        checklists: Writes the profiles and checklists. The default is the `ChecklistReward` in `reward`.
        **sampling: The sampling options of `best_of_n`.

    Returns:
        The `PolicySummary` of each policy, by name. Its `measures[reward_name]` has the `mean` reward and the
        comparisons `against_base`, `against_swapped` and `without_profile`. Each comparison has a `gain` and
        a `win_rate` with 95% bootstrap confidence intervals, or is None if it could not be measured.

    Raises:
        InputError: If a list of completions and `rows` differ in length, an argument is invalid, or a row
            is invalid or has no checklist.
        JudgmentError: If the reward's failure rate exceeds its `max_failure_rate`, or a server fails to
            return a completion.

    Example:
        ```python
        from alignment import evaluate_policies, sample
        from reward import ChecklistReward

        policy = "HuggingFaceTB/SmolLM2-135M-Instruct"
        reward = ChecklistReward("MoritzLaurer/deberta-v3-base-zeroshot-v2.0", history=sample.VOTES)
        rows = [{"user_id": "likes-lists", "prompt": "How do I brew green tea?"}]
        summaries = evaluate_policies({"base": policy, "dpo": "runs/dpo"}, reward, rows)
        print(summaries["dpo"]["measures"]["checklist"]["against_base"]["win_rate"])
        ```
    """
    check_rewards(reward, checklists)
    check_integer("samples", samples, minimum=1)
    sampling_options = parse_sampling_options(sampling)
    rows = collect_rows(rows)
    check_policies(policies, len(rows))
    references = parse_rows(rows, _parse_references)

    resources = RunResources()
    scorer = Scorer(reward, checklists, resources)
    tasks = _build_tasks(rows, scorer)

    queries = [task.query for task in tasks]
    policies_by_name: dict[str, Policy] = {}
    for name, policy in policies.items():
        if isinstance(policy, list | tuple):
            # By identity, because rows that differ only in a column such as `profile` have equal queries.
            policies_by_name[name] = PrecomputedPolicy(zip(queries, policy, strict=True), get_key=id)
        else:
            sampler = _create_sampler(cast(Model, policy), sampling_options, resources)
            policies_by_name[name] = SamplingPolicy(sampler, int(samples))

    model_names = (str(policy) for policy in policies.values() if isinstance(policy, str | Path))
    tokenizer_name = next(model_names, "")
    examples = build_eval_examples(tasks, references, scorer)
    with resources.memory:
        eval_rows = run_policies(
            examples, policies_by_name, {get_reward_name(reward): scorer}, tokenizer_name=tokenizer_name
        )
        return summarize_policies(eval_rows)


def _create_sampler(policy: Model, options: SamplingOptions, resources: RunResources) -> Sampler:
    return Sampler(load_model(policy), options.arguments, options.seed, resources)


def _parse_references(row: Row) -> list[str]:
    return [parse_response(row, "reference")] if row.get("reference") else []


def _build_tasks(rows: Iterable[Row], scorer: Scorer, sampler: Sampler | None = None) -> list[Task]:
    """Build one task per row. The API returns one result per row, so it raises where a command would skip."""
    tasks = []
    for row_number, task in enumerate(scorer.build_tasks(rows), start=1):
        if task is None:
            raise InputError(
                f"Row {row_number}: {NO_CHECKLIST_FAILURE}. Add a `checklist`, or remove it from `rows`."
            )
        if sampler is not None and not sampler.is_within_limit(task.chat):
            raise InputError(
                f"Row {row_number}: `prompt` and its profile exceed the limit of "
                f"{sampler.max_prompt_length} tokens. "
                "Shorten the prompt, raise `max_prompt_tokens`, or lower `max_new_tokens`."
            )
        tasks.append(task)
    return tasks
