"""The stages that several commands share."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from trl import ModelConfig

from alignment import sample
from alignment.commands.training_context import TrainingContext
from alignment.config.arguments import PolicyArguments, SamplingArguments
from alignment.config.parser import CommandConfig
from alignment.data.forgotten import apply_deletion_record
from alignment.data.loading import load_inference_inputs
from alignment.data.prompt_leakage import inherit_training_rows
from alignment.evaluation.comparison import EvalExample, build_eval_examples, run_policies
from alignment.evaluation.gates import GATE_FAILED_EXIT_CODE, find_failed_gates
from alignment.evaluation.lineage import describe_initial_policy
from alignment.evaluation.metrics import RuleBasedChecks, summarize_policies
from alignment.evaluation.policies import SamplingPolicy
from alignment.evaluation.results import CONTROL_CONDITIONS, SWAPPED_PROFILE
from alignment.inference.profile_export import PROMPTING_GUIDE, save_profiles
from alignment.inference.sampler import Sampler
from alignment.report.charts import plot_training_curves
from alignment.report.gate_tables import build_gate_tables
from alignment.report.policy_tables import build_policy_charts, build_policy_tables, format_two_user_example
from alignment.report.traces import build_policy_traces
from alignment.run.context import RunContext
from alignment.run.usage import Stage, measure_stage
from alignment.scoring.run_reward import save_run_reward
from alignment.scoring.scorer import Scorer, Task
from alignment.storage.output_directory import (
    CHECKLISTS_FILE,
    CORRECTIONS_FILE,
    HELD_OUT_FILE,
    PROMPTING_GUIDE_FILE,
    TRAINED_ON_FILE,
)
from alignment.storage.training_data import save_training_data
from alignment.training.preference_pairs import build_contrast_groups
from alignment.training.record import TrainingRecord
from alignment.update.plan import UpdatePlan
from reward.models.loading import load_model, replace_model_path


@dataclass(frozen=True)
class SamplerFactory:
    """Creates samplers that share a run's resources and sampling options.

    Attributes:
        context: The current run.
        model_args: Specifies the default model, its revision, and the dtype of every model.
        sampling_args: The sampling options.
        seed: The base seed.
    """

    context: RunContext
    model_args: PolicyArguments | ModelConfig
    sampling_args: SamplingArguments
    seed: int

    def __call__(self, model: str | Path | None = None, seed_offset: int = 0) -> Sampler:
        """Create a sampler.

        Args:
            model: A model name, or a `Path` of weights to load on the default model's backend. None or an
                empty string selects the default model.
            seed_offset: Added to `seed`.

        Returns:
            A sampler for the model.
        """
        default_name = self.model_args.model_name_or_path
        model_name = replace_model_path(default_name, model) if isinstance(model, Path) else model
        # `--model_revision` refers to the default model only.
        revision = None if model else self.model_args.model_revision
        policy = load_model(model_name or default_name, self.model_args.dtype, revision)
        return Sampler(policy, self.sampling_args, self.seed + seed_offset, self.context.resources)


@measure_stage(Stage.CHECKLISTS)
def prepare_groups(
    context: RunContext,
    scorer: Scorer,
    sampler: Sampler,
    contrast_users: int,
    update: UpdatePlan | None = None,
) -> list[list[Task]]:
    """Build the training tasks, and save the data, the reward, the profiles and the checklists.

    Args:
        context: The current run.
        scorer: Writes the profiles and checklists.
        sampler: Provides the prompt length limit.
        contrast_users: Number of additional users per training prompt.
        update: The plan, if the run is an update. Any of its users can then be a contrast user, so that the
            users without new prompts are still trained on.

    Returns:
        The tasks, grouped by training query: its user's task and those of the contrast users.
    """
    if update is None:
        trained_on_rows = inherit_training_rows(context.inputs, context.setup["model"])
    else:
        trained_on_rows = update.list_trained_on_rows()
        context.output.save_rows(CORRECTIONS_FILE, update.corrections)
    context.output.save_rows(TRAINED_ON_FILE, trained_on_rows)
    save_training_data(context.output, context.inputs.unsplit or context.inputs)
    save_run_reward(context, scorer)
    save_profiles(scorer, context.output)
    earlier_user_ids = () if update is None else scorer.history.by_user.keys()
    groups = build_contrast_groups(context.inputs.train, scorer, sampler, contrast_users, earlier_user_ids)
    context.output.save_rows(CHECKLISTS_FILE, (task.to_row() for task in chain.from_iterable(groups)))
    return groups


@measure_stage(Stage.EVALUATION)
def build_held_out_examples(
    context: RunContext, scorer: Scorer, control_conditions: Sequence[str]
) -> list[EvalExample]:
    """Build the evaluation examples of a run's held-out prompts.

    Args:
        context: The current run.
        scorer: Writes the profiles and checklists.
        control_conditions: A subset of `CONTROL_CONDITIONS`.

    Returns:
        One example per held-out prompt whose checklist could be written.
    """
    tasks = scorer.build_tasks(context.inputs.held_out)
    return build_eval_examples(tasks, context.inputs.references, scorer, control_conditions)


def get_rule_based_checks(context: RunContext) -> RuleBasedChecks:
    """Return the rule-based checks of the sample's users if the run uses the sample, otherwise no checks."""
    return sample.CHECKS if context.uses_sample_data else {}


def finish_training(
    context: TrainingContext,
    scorer: Scorer,
    create_sampler: SamplerFactory,
    eval_samples: int,
    training_records: Mapping[str, TrainingRecord],
) -> dict[str, Any]:
    """Evaluate the trained policy against its baseline, check the gates, and report.

    The baseline is the previous policy in an update, and otherwise the initial one.

    Args:
        context: The current run, whose output directory contains the trained model.
        scorer: The training reward.
        create_sampler: Its default model is the initial policy.
        eval_samples: Number of completions per held-out prompt, policy and condition.
        training_records: The output of each `run_training` call, by its name in the charts.

    Returns:
        The contents of `results.json`.

    Raises:
        SystemExit: With `GATE_FAILED_EXIT_CODE` if a gate fails, after all outputs are saved.
    """
    output = context.output
    reward_name = context.setup["reward"]
    output.save_text(PROMPTING_GUIDE_FILE, PROMPTING_GUIDE)

    conditions = [SWAPPED_PROFILE] if context.thresholds.max_regression is None else CONTROL_CONDITIONS
    examples = build_held_out_examples(context, scorer, conditions)
    if context.update is None:
        baseline = describe_initial_policy(context.setup["model"])
        policies = {"base": SamplingPolicy(create_sampler(), eval_samples)}
    else:
        baseline = f"the policy of {context.update.baseline_run}"
        policies = {"previous": SamplingPolicy(create_sampler(context.update.baseline_model), eval_samples)}
    policies["trained"] = SamplingPolicy(create_sampler(output.model), eval_samples)
    rows = run_policies(examples, policies, {reward_name: scorer}, swap_baseline_profile=False)
    output.save_rows(HELD_OUT_FILE, rows)
    summaries = summarize_policies(rows, get_rule_based_checks(context))
    failed_gates = find_failed_gates(summaries, context.thresholds)

    step_count = sum(record["steps"] for record in training_records.values())
    logs = {name: record["log"] for name, record in training_records.items()}
    # Console output ends up in job logs, so it shows an example only from the sample data.
    message = format_two_user_example(rows, "trained") if context.uses_sample_data else ""
    guide_path = output.path / PROMPTING_GUIDE_FILE
    message += f"The policy is in {output.model}. {guide_path} shows how to prompt it."
    if failed_gates:
        message += " It failed its gates: do not serve it."
    tables = build_policy_tables(summaries, {reward_name: ["trained"]}, baseline)
    results = context.finish(
        {
            "steps": step_count,
            "baseline": baseline,
            "policies": summaries,
            "failed_gates": failed_gates,
            "lineage": context.lineage,
        },
        message,
        tables=[*tables, *build_gate_tables(context.thresholds, failed_gates)],
        charts=[*plot_training_curves(logs), *build_policy_charts(summaries, rows)],
        traces=build_policy_traces(rows, scorer.history.feedback_by_user),
    )
    if failed_gates:
        sys.exit(GATE_FAILED_EXIT_CODE)
    return results


def start_inference_run(config: CommandConfig[Any]) -> tuple[RunContext, Sampler, Scorer, list[Task]]:
    """Load the inputs of `best-of-n` or `refine`, and start its run.

    Args:
        config: The command's `data`, `reward`, `sampling`, `policy` and `output` options.

    Returns:
        The run's context, its sampler and scorer, and the tasks whose prompts fit the policy.
    """
    options = config.options
    inputs, queries = load_inference_inputs(options.data, options.sampling.prompts)
    inputs.train = queries
    apply_deletion_record(inputs, options.output.output_dir)
    context = RunContext(config, inputs)
    create_sampler = SamplerFactory(context, options.policy, options.sampling, options.output.seed)
    sampler = create_sampler()
    scorer = Scorer.from_arguments(options.reward, inputs.feedback, context.resources)
    tasks = sampler.filter_by_prompt_length(scorer.build_tasks(inputs.train))
    context.output.defer_write(partial(save_run_reward, context, scorer))
    return context, sampler, scorer, tasks
