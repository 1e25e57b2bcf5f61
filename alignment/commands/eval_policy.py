"""`personal-align eval-policy`: any number of policies against a baseline, on held-out users or prompts."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from alignment.commands.pipeline import SamplerFactory, build_held_out_examples, get_rule_based_checks
from alignment.config.arguments import (
    DataArguments,
    GateArguments,
    HeldOutArguments,
    OutputArguments,
    PolicyArguments,
    RefineArguments,
    RewardArguments,
    SamplingArguments,
    define_option,
)
from alignment.config.parser import parse_command
from alignment.data.forgotten import apply_deletion_record
from alignment.data.loading import CommandData, load_training_inputs
from alignment.data.prompt_leakage import check_prompt_leakage
from alignment.evaluation.comparison import run_policies
from alignment.evaluation.gates import (
    GATE_FAILED_EXIT_CODE,
    GateThresholds,
    check_held_out_size,
    find_failed_gates,
)
from alignment.evaluation.lineage import describe_initial_policy
from alignment.evaluation.metrics import summarize_policies
from alignment.evaluation.policies import BestOfNPolicy, Policy, RefinementPolicy, SamplingPolicy
from alignment.evaluation.policy_spec import (
    PolicySpec,
    find_optimized_policies,
    load_precomputed_policy,
    parse_policy_specs,
)
from alignment.evaluation.results import CONTROL_CONDITIONS, NO_PROFILE, SWAPPED_PROFILE, EvalRow
from alignment.report.gate_tables import build_gate_tables
from alignment.report.policy_tables import build_policy_charts, build_policy_tables
from alignment.report.traces import build_policy_traces
from alignment.run.context import RunContext
from alignment.scoring.factory import load_named_reward
from alignment.scoring.run_reward import save_run_reward
from alignment.scoring.scorer import Scorer
from alignment.storage.output_directory import HELD_OUT_FILE
from reward.errors import InputError


@dataclass
class ComparisonArguments:
    """The policies to compare and the evaluation rewards."""

    policies: list[str] = define_option(
        [], "Each is [LABEL=] a model or run directory, best-of-N[:MODEL], refined[:MODEL], or a file."
    )
    baseline: str = define_option(
        "base", "The policy that the others are compared with; `base` is --model_name_or_path."
    )
    eval_rewards: list[str] = define_option(
        [], "Evaluation rewards, each reported separately. Default: --reward."
    )
    checks: list[str] = define_option(
        list(CONTROL_CONDITIONS),
        "Control conditions: also sample with a contrast user's profile, and with no profile.",
        (*CONTROL_CONDITIONS, "none"),
    )


@dataclass(frozen=True)
class EvalPolicyOptions:
    """The argument groups of `eval-policy`."""

    data: DataArguments
    reward: RewardArguments
    comparison: ComparisonArguments
    gates: GateArguments
    held_out: HeldOutArguments
    sampling: SamplingArguments
    refinement: RefineArguments
    policy: PolicyArguments
    output: OutputArguments


def run(argv: Sequence[str]) -> dict[str, Any]:
    """Run `eval-policy`.

    Args:
        argv: The command-line arguments after the command name.

    Returns:
        The contents of `results.json`.

    Raises:
        InputError: If an option or an input file is invalid, or a policy was trained on a held-out row.
        SystemExit: With `GATE_FAILED_EXIT_CODE` if a gate fails, after all outputs are saved.
    """
    config = parse_command("eval-policy", EvalPolicyOptions, argv)
    options = config.options
    _check_gate_conditions(options.comparison, options.gates)
    specs = parse_policy_specs(options.comparison.baseline, options.comparison.policies)
    inputs = load_training_inputs(options.data, options.sampling.prompts, options.held_out)
    apply_deletion_record(inputs, options.output.output_dir)
    check_held_out_size(GateThresholds.from_arguments(options.gates), inputs.held_out)
    _check_leakage(specs, inputs, options)
    precomputed_policies = {
        spec.label: load_precomputed_policy(spec, inputs, options.data) for spec in specs if spec.is_file
    }

    context = RunContext(config, inputs)
    scorer = Scorer.from_arguments(options.reward, inputs.feedback, context.resources)
    policies = _create_policies(specs, precomputed_policies, context, scorer, options)
    eval_scorers = _create_eval_scorers(context, scorer, options)
    control_conditions = [condition for condition in options.comparison.checks if condition != "none"]
    examples = build_held_out_examples(context, scorer, control_conditions)
    rows = run_policies(examples, policies, eval_scorers, tokenizer_name=options.policy.model_name_or_path)
    context.output.save_rows(HELD_OUT_FILE, rows)
    save_run_reward(context, scorer)

    results = _report_results(rows, specs, context, scorer, options)
    if results["failed_gates"]:
        sys.exit(GATE_FAILED_EXIT_CODE)
    return results


def _check_gate_conditions(comparison: ComparisonArguments, gates: GateArguments) -> None:
    """Reject a gate whose control condition is disabled, because it could only fail."""
    for option, condition in (("min_gain_over_swapped", SWAPPED_PROFILE), ("max_regression", NO_PROFILE)):
        if getattr(gates, option) is not None and condition not in comparison.checks:
            raise InputError(f"--{option} needs `{condition}` in --checks, got {comparison.checks}.")


def _check_leakage(specs: Sequence[PolicySpec], inputs: CommandData, options: EvalPolicyOptions) -> None:
    # `--split` has no effect with `--eval_prompts`, or with the sample, which has its own held-out prompts.
    uses_split = bool(options.data.data) and not options.held_out.eval_prompts
    by_user = uses_split and options.held_out.split == "user"
    for spec in specs:
        model_name = spec.get_model_name(options.policy.model_name_or_path)
        check_prompt_leakage(spec.label, model_name, inputs.held_out, by_user=by_user)


def _create_policies(
    specs: Sequence[PolicySpec],
    precomputed_policies: Mapping[str, Policy],
    context: RunContext,
    scorer: Scorer,
    options: EvalPolicyOptions,
) -> dict[str, Policy]:
    create_sampler = SamplerFactory(context, options.policy, options.sampling, options.output.seed)
    refinement = options.refinement
    policies: dict[str, Policy] = {}
    for spec in specs:
        if spec.label in precomputed_policies:
            policies[spec.label] = precomputed_policies[spec.label]
            continue
        sampler = create_sampler(spec.source)
        if spec.is_refined:
            policies[spec.label] = RefinementPolicy(sampler, scorer, refinement.rewrites, refinement.feedback)
        elif spec.best_of is not None:
            policies[spec.label] = BestOfNPolicy(sampler, scorer, spec.best_of)
        else:
            policies[spec.label] = SamplingPolicy(sampler, options.held_out.eval_samples)
    return policies


def _create_eval_scorers(
    context: RunContext, scorer: Scorer, options: EvalPolicyOptions
) -> dict[str, Scorer]:
    """Create a scorer for each of `--eval_rewards`. The default is `scorer`, which has `--reward`."""
    if not options.comparison.eval_rewards:
        return {context.setup["reward"]: scorer}
    assert scorer.checklist_reward is not None  # `Scorer.from_arguments` always creates one
    scorers = {}
    for name in options.comparison.eval_rewards:
        reward = load_named_reward(name, scorer.checklist_reward, options.reward, context.resources)
        scorers[name] = scorer.replace_reward(reward)
    return scorers


def _find_optimized_policies_by_reward(
    specs: Sequence[PolicySpec], context: RunContext, options: EvalPolicyOptions
) -> dict[str, list[str]]:
    components_by_reward = {name: [name] for name in options.comparison.eval_rewards}
    if not components_by_reward:
        components_by_reward = {context.setup["reward"]: options.reward.reward}
    default_model = options.policy.model_name_or_path
    return {
        name: find_optimized_policies(specs, components, options.reward, default_model)
        for name, components in components_by_reward.items()
    }


def _describe_baseline(spec: PolicySpec, default_model: str) -> str:
    if spec.is_file:
        return f"the responses in {spec.source}"
    description = describe_initial_policy(spec.get_model_name(default_model))
    if spec.is_refined:
        return f"refinement of {description}"
    if spec.best_of is not None:
        return f"best-of-{spec.best_of} of {description}"
    return description


def _report_results(
    rows: Sequence[EvalRow],
    specs: Sequence[PolicySpec],
    context: RunContext,
    scorer: Scorer,
    options: EvalPolicyOptions,
) -> dict[str, Any]:
    """Compute the metrics and the gates, save the report, and return the contents of `results.json`."""
    summaries = summarize_policies(rows, get_rule_based_checks(context))
    optimized_policies = _find_optimized_policies_by_reward(specs, context, options)
    thresholds = GateThresholds.from_arguments(options.gates)
    failed_gates = find_failed_gates(summaries, thresholds)

    baseline_description = _describe_baseline(specs[0], options.policy.model_name_or_path)
    tables = build_policy_tables(summaries, optimized_policies, baseline_description)
    tables += build_gate_tables(thresholds, failed_gates)
    return context.finish(
        {
            "baseline": baseline_description,
            "policies": summaries,
            "optimised_the_same_reward": optimized_policies,
            "failed_gates": failed_gates,
        },
        f"The responses are in {context.output.path / HELD_OUT_FILE}.",
        tables=tables,
        charts=build_policy_charts(summaries, rows),
        traces=build_policy_traces(rows, scorer.history.feedback_by_user),
    )
