"""The values of `--policies` and `--baseline`: their syntax, and the files that they refer to."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from alignment.config.arguments import DataArguments, RewardArguments
from alignment.data.loading import CommandData, parse_column_mapping
from alignment.evaluation.lineage import list_lineage
from alignment.evaluation.policies import PrecomputedPolicy
from alignment.storage.output_directory import read_config
from reward.data import load_responses
from reward.data.sources import FILE_SUFFIXES
from reward.errors import InputError
from reward.network import is_url

POLICY_SPEC_PATTERN = re.compile(
    r"(?:(?P<label>[\w -]+)=)?"
    r"(?P<policy>"
    r"(?:(?P<method>refined|best-of-(?P<best_of>[1-9]\d*))(?::|\Z))?"
    r"(?P<source>.*)"
    r")"
)


@dataclass(frozen=True)
class PolicySpec:
    """A parsed `[LABEL=]SOURCE`, `[LABEL=]best-of-N[:SOURCE]` or `[LABEL=]refined[:SOURCE]`.

    Attributes:
        label: The policy's name in the results. The default is the text of the specification.
        source: A model, a run directory or a file of completions. Empty for `--model_name_or_path`.
        best_of: N for `best-of-N`, otherwise None.
        is_refined: Whether the method is `refined`.
    """

    label: str
    source: str
    best_of: int | None
    is_refined: bool

    @classmethod
    def parse(cls, text: str) -> PolicySpec:
        """Parse one specification.

        Args:
            text: A value of `--policies` or `--baseline`. The source `base` means `--model_name_or_path`.

        Returns:
            The parsed specification.

        Raises:
            InputError: If `text` is empty or has only a label.
        """
        match = POLICY_SPEC_PATTERN.fullmatch(text.strip())
        if not match or not match["policy"]:
            raise InputError(
                f"--policies: {text!r} names no policy. "
                "Pass a model, a run directory, a file, best-of-N[:MODEL] or refined[:MODEL]."
            )
        return cls(
            label=match["label"] or match["policy"],
            source="" if match["source"] == "base" else match["source"],
            best_of=int(match["best_of"]) if match["best_of"] else None,
            is_refined=match["method"] == "refined",
        )

    @property
    def is_file(self) -> bool:
        """Whether `source` is a file of precomputed completions."""
        return not is_url(self.source) and Path(self.source).suffix in FILE_SUFFIXES

    def get_model_name(self, default_model: str) -> str:
        """Return `source`, or `default_model` (the value of `--model_name_or_path`) if it is empty."""
        return self.source or default_model


def parse_policy_specs(baseline: str, policies: Sequence[str]) -> list[PolicySpec]:
    """Parse the policies to compare.

    Args:
        baseline: The value of `--baseline`.
        policies: The values of `--policies`. Exact duplicates are ignored.

    Returns:
        The specifications, baseline first.

    Raises:
        InputError: If a value is invalid, there is no policy besides the baseline, or labels are not unique.
    """
    specs = [PolicySpec.parse(text) for text in dict.fromkeys([baseline, *policies])]
    if len(specs) < 2:
        raise InputError(
            f"--policies needs a policy other than --baseline {baseline!r}, got {list(policies)}. "
            "For example, pass --policies runs/dpo best-of-8."
        )
    [(label, label_count)] = Counter(spec.label for spec in specs).most_common(1)
    if label_count > 1:
        raise InputError(
            f"--policies and --baseline need different labels, got {label!r} {label_count} times. "
            "Set a label with LABEL=POLICY."
        )
    return specs


def load_precomputed_policy(
    spec: PolicySpec, inputs: CommandData, data_args: DataArguments
) -> PrecomputedPolicy:
    """Load a file of completions.

    Args:
        spec: A specification whose `is_file` is true.
        inputs: The command's data. The number of unused completions is added to its `counts`.
        data_args: Provides the column mapping.

    Returns:
        A policy that returns the file's completions.

    Raises:
        InputError: If the file has no completion for any held-out prompt.
    """
    rows = load_responses(spec.source, parse_column_mapping(data_args))
    policy = PrecomputedPolicy((row, row.response) for row in rows)
    used_count = sum(len(policy.get_completions(query)) for query in inputs.held_out)
    if not used_count:
        raise InputError(
            f"--policies: {spec.source} has no response to any of the {len(inputs.held_out)} held-out "
            "prompts. To evaluate on the file's prompts, also pass it as --eval_prompts."
        )
    inputs.counts[f"responses of {spec.label} to other prompts"] = len(rows) - used_count
    return policy


def find_optimized_policies(
    specs: Sequence[PolicySpec], reward_names: Sequence[str], reward_args: RewardArguments, default_model: str
) -> list[str]:
    """Find the policies for which an evaluation reward cannot detect reward hacking.

    Args:
        specs: The evaluated policies.
        reward_names: The evaluation reward, or its components if it is a mixture.
        reward_args: The command's reward options, which best-of-N and refinement select with.
        default_model: The value of `--model_name_or_path`.

    Returns:
        The labels of the policies that select with any of `reward_names`, or were trained on one in any run.
    """
    evaluation_rewards = {_normalize_reward_name(name) for name in reward_names}
    labels = []
    for spec in specs:
        if evaluation_rewards & _find_optimized_rewards(spec, reward_args, default_model):
            labels.append(spec.label)
    return labels


def _find_optimized_rewards(spec: PolicySpec, reward_args: RewardArguments, default_model: str) -> set[str]:
    reward_names: list[str] = []
    if spec.is_refined or spec.best_of is not None:
        reward_names.extend(reward_args.reward)

    for run_directory in list_lineage(spec.get_model_name(default_model)):
        reward_names.append(str(run_directory))  # As a reward, a run is the one that it trained on.
        run_config = read_config(run_directory, ["reward", "judge"])
        for name in run_config.get("reward", []):
            # A checklist reward with a different judge is a different reward.
            if _normalize_reward_name(name) != "checklist" or run_config["judge"] == reward_args.judge:
                reward_names.append(name)
    return {_normalize_reward_name(name) for name in reward_names}


def _normalize_reward_name(name: str) -> str:
    """Map every path of a run directory, and of its `model/` subdirectory, to the same string."""
    if name == "auto":  # It is the checklist reward, or a fusion that contains it.
        return "checklist"
    path = Path(name)
    return str(path.resolve()).removesuffix("/model") if path.is_dir() else name
