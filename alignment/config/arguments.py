"""The argument groups that several commands share.

Field names are the flags and the keys of `config.yaml`. Model and trainer options are TRL's dataclasses, and
model names come from the presets.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from reward.checklist.checklist import MAX_CRITERIA
from reward.checklist.judge_kind import JudgeKind
from reward.checklist.weighting import PAPER_WEIGHTS
from reward.errors import InputError, format_validation_error

Fraction = Annotated[float, Field(ge=0, le=1)]
DTypeName = Literal["auto", "float32", "bfloat16", "float16"]


def define_option(default: Any, help_text: str, choices: tuple[str, ...] | None = None) -> Any:
    """Declare a dataclass field that is also a command-line flag.

    Args:
        default: The default value. A list is copied for each instance.
        help_text: The description in `--help`.
        choices: The allowed elements of a list option. A scalar option declares its choices with `Literal`.

    Returns:
        A `dataclasses.field` with the metadata that `TrlParser` reads.
    """
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata={"help": help_text, "choices": choices})
    return field(default=default, metadata={"help": help_text})


def validate_arguments(arguments: object) -> None:
    """Check each field of an argument group against the constraints in its annotation.

    Args:
        arguments: An instance of an argument dataclass.

    Raises:
        InputError: If a value violates a constraint.
    """
    for name, annotation in get_type_hints(type(arguments), include_extras=True).items():
        value = getattr(arguments, name)
        try:
            TypeAdapter(annotation).validate_python(value)
        except ValidationError as error:
            raise InputError(f"--{name}: {format_validation_error(error)}, got {value!r}.") from None


@dataclass
class DataArguments:
    """The preference dataset, the cache and the preset."""

    data: str | None = define_option(None, "Chat logs or votes: a file or a dataset. Default: the sample.")
    columns: list[str] = define_option([], "Column mapping, as FIELD=COLUMN: user_id=uid prompt=question.")
    max_users: PositiveInt | None = define_option(None, "Maximum number of users, selected by hash of ID.")
    skip_bad_rows: bool = define_option(False, "Skip and count invalid rows of `--data` instead of stopping.")
    cache: str | None = define_option(
        None, "Cache directory to share between runs. Default: OUTPUT_DIR/stages."
    )
    preset: str = define_option(
        "cpu", "Default models and settings: cpu, gpu or paper. If unset, gpu on a GPU of 40 GB or more."
    )
    generation_backend: Literal["auto", "transformers", "vllm"] = define_option(
        "transformers", "Engine that samples and writes checklists. auto: vLLM on a GPU, if it is installed."
    )


@dataclass
class OutputArguments:
    """The options that a TRL trainer config provides, for commands that have no trainer."""

    output_dir: str = define_option("runs", "Output directory.")
    seed: NonNegativeInt = define_option(42, "Random seed of all sampling.")


@dataclass
class ChecklistArguments:
    """The parameters of `ChecklistReward`."""

    judge: str = define_option("", "Judge model: a Hub name, a directory, vllm:NAME or a server URL.")
    judge_kind: JudgeKind = define_option(
        "auto", "Scoring method: label logprobs (profile first or last), one generation, or NLI."
    )
    judge_dtype: Literal[DTypeName, "int8"] = define_option(
        "auto", "Judge and writer dtype. int8 applies only to an NLI judge on an x86 CPU."
    )
    writer: str | None = define_option(
        None, "Checklist writer: `probe`, `catalog`, a catalog file, `prompted` (the judge) or a model."
    )
    open_criteria: bool = define_option(
        True, "Turn what users state into criteria in their own words; false is the paper's method."
    )
    num_checklists: PositiveInt = define_option(
        1, "Checklists that a prompted writer samples and averages per query."
    )
    quality_floor: bool = define_option(
        True, "Rank off-topic, incoherent, empty, echoed and needlessly refusing responses last."
    )
    team_criteria: str | None = define_option(
        None, "YAML list of criteria that personal criteria cannot outweigh."
    )
    overrides: str | None = define_option(None, "YAML file that pins, removes or relabels users' criteria.")
    weights: list[float] = define_option(
        list(PAPER_WEIGHTS), "Weights of Essential, Important and Optional criteria."
    )
    max_criteria: Annotated[int, Field(ge=1, le=MAX_CRITERIA)] = define_option(
        6, "Maximum personal criteria per checklist."
    )
    max_history: PositiveInt = define_option(64, "Maximum votes per user, most recent first.")
    history_folds: PositiveInt = define_option(
        2, "Number of history folds. A voted prompt is judged with the votes outside its fold."
    )
    population_size: PositiveInt = define_option(128, "Number of votes in the population sample.")
    max_failure_rate: Fraction = define_option(0.2, "Stop above this fraction of failed judgments.")


@dataclass
class AutoArguments:
    """The fitting and selection of `--reward auto`."""

    auto_max_pairs: PositiveInt = define_option(
        2000, "Maximum pairs that `auto` fits and selects on. With fewer than 300, it fits no fusion."
    )
    auto_experts: list[str] = define_option(
        [], "Experts of the fusion that `auto` fits. Default: the judge's own model, or SmolLM2-135M."
    )


@dataclass
class RewardArguments(AutoArguments, ChecklistArguments):
    """The reward to use, and the parameters of the checklist reward."""

    reward: Annotated[list[str], Field(min_length=1)] = define_option(
        ["auto"],
        "`auto` (selected on held-out votes), `checklist`, a run, a saved reward, a fusion, a URL, "
        "file.py:name or module:name. Several are mixed.",
    )
    mix_weights: list[float] = define_option([], "One weight per --reward. Default: equal weights.")
    expert_devices: list[str] = define_option([], "One device per expert of a fusion.")
    trust_expert_code: bool = define_option(False, "Run the custom code of experts and of a saved reward.")


@dataclass
class PolicyArguments:
    """The policy of a command that only samples. Training commands use TRL's `ModelConfig`."""

    model_name_or_path: str = define_option(
        "", "Policy: a Hub name, a model or output directory, vllm:NAME or a server URL."
    )
    model_revision: str | None = define_option(None, "Branch or commit of the policy on the Hub.")
    dtype: DTypeName | None = define_option(None, "Policy dtype. Default: selected for the device.")


@dataclass
class PromptArguments:
    """The prompts to sample completions for."""

    prompts: str | None = define_option(None, "Prompts without votes: rows of user_id, prompt.")
    max_prompt_tokens: PositiveInt = define_option(4096, "Skip longer prompts, profile included.")


@dataclass
class SamplingArguments(PromptArguments):
    """The sampling parameters of the policy."""

    max_new_tokens: PositiveInt = define_option(512, "Maximum completion length in tokens.")
    temperature: NonNegativeFloat = define_option(0.8, "Sampling temperature; 0 is greedy.")
    top_k: NonNegativeInt = define_option(50, "Top-k sampling; 0 disables it.")


@dataclass
class RefineArguments:
    """Iterative refinement with checklist feedback."""

    feedback: Literal["missed", "paper"] = define_option(
        "missed",
        "Refinement feedback: the unmet criteria, accepting only improvements, or the whole checklist, once.",
    )
    rewrites: PositiveInt = define_option(2, "Maximum number of refinement rounds.")


@dataclass
class PairArguments(SamplingArguments, RefineArguments):
    """The construction of DPO preference pairs."""

    pair_sources: Annotated[list[str], Field(min_length=1)] = define_option(
        ["samples"],
        "Best vs. worst sample, refined vs. draft, or the users' votes.",
        ("samples", "refined", "votes"),
    )
    num_samples: PositiveInt = define_option(4, "Completions sampled per prompt and user.")
    guided_share: Fraction = define_option(
        0.5, "Fraction of completions sampled with the user's chosen responses as few-shot examples."
    )
    contrast_users: NonNegativeInt = define_option(
        1, "Other users that each prompt is also sampled and ranked for."
    )
    min_margin: NonNegativeFloat = define_option(0.1, "Minimum reward margin of chosen over rejected.")


@dataclass
class HeldOutArguments:
    """The held-out set for policy evaluation."""

    eval_prompts: str | None = define_option(
        None, "Held-out rows of user_id, prompt. Default: a split of --data."
    )
    split: Literal["prompt", "user", "time"] = define_option("prompt", "How to split the data.")
    held_out: NonNegativeFloat = define_option(0.15, "Held-out size: a fraction, or a count if 1 or more.")
    max_eval_prompts: PositiveInt = define_option(256, "Maximum number of (user, prompt) rows to evaluate.")
    eval_samples: PositiveInt = define_option(2, "Completions sampled per held-out row and policy.")


@dataclass
class GateArguments:
    """The release gates, which a policy must pass against its baseline."""

    min_win_rate: Fraction | None = define_option(
        None, "Exit with status 3 unless the win rate's interval is at least this."
    )
    min_gain_over_swapped: NonNegativeFloat | None = define_option(
        None, "Exit with status 3 unless the interval of the gain over a swapped profile is above this."
    )
    max_regression: NonNegativeFloat | None = define_option(
        None, "Exit with status 3 if the interval allows a larger loss with no profile, or on team criteria."
    )


@dataclass
class UpdateArguments:
    """The run that a training run updates."""

    previous_run: str | None = define_option(
        None, "The run to update. Its data is kept, and its options are the defaults."
    )
    start_from: Literal["auto", "previous", "base"] = define_option(
        "auto", "An update's initial weights. auto: the previous policy, unless it reflects a forgotten user."
    )


@dataclass
class TestUserArguments:
    """The test split for reward training and evaluation."""

    test_users: NonNegativeFloat = define_option(
        0.2, "Test users, selected by hash of ID: a fraction, or a count if 1 or more."
    )


@dataclass
class GeneratorArguments:
    """The construction of the checklist generator's SFT dataset."""

    teacher: str = define_option("catalog", "Teacher: a language model, `catalog` or a catalog file.")
    max_attempts: PositiveInt = define_option(
        3, "Rejection sampling attempts per pair before the pair is dropped."
    )
    embedder: str = define_option(
        "Qwen/Qwen3-Embedding-0.6B", "The sentence-transformers model that embeds users."
    )
    clusters: list[PositiveInt] = define_option(
        [10], "Number of k-means clusters. Of several, the best silhouette score is selected."
    )
    negative_users: NonNegativeInt = define_option(
        3, "Number of distant users to sample negative responses for; 0 for none."
    )
    negative_candidates: PositiveInt = define_option(
        32, "Maximum users of the farthest cluster to compare per query."
    )
    negative_model: str | None = define_option(
        None, "Model that generates the negatives. Default: the teacher, or else --model_name_or_path."
    )
    negative_tokens: PositiveInt = define_option(512, "Maximum length of a negative response in tokens.")
    essential_share: NonNegativeFloat = define_option(
        0.4, "Cumulative saliency up to which criteria are Essential."
    )
    important_share: NonNegativeFloat = define_option(
        0.9, "Cumulative saliency up to which criteria are Important."
    )


@dataclass
class FusionArguments:
    """The experts, hyperparameter search and losses of a reward-model fusion."""

    experts: list[str] = define_option(
        [], "Frozen expert models: sequence classifiers, ArmoRM, or any model with hidden states."
    )
    expert_dtype: DTypeName = define_option("auto", "Expert dtype.")
    expert_max_tokens: PositiveInt = define_option(4096, "Truncate longer expert inputs, and count them.")
    trust_expert_code: bool = define_option(False, "Load experts with trust_remote_code.")
    readouts: Annotated[list[str], Field(min_length=1)] = define_option(
        ["0.75/both", "0.75/last", "0.75/mean", "0.5/both"],
        "Readouts to search, as DEPTH/POOLING. POOLING is last, mean, both or all.",
    )
    dropouts: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=1)] = define_option(
        [0.5, 0.2], "Readout dropout rates to search."
    )
    choose_pool: bool = define_option(True, "Drop an expert if validation is clearly better without it.")
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] = define_option(
        [40, 43, 45], "Random seeds; one head is trained per seed."
    )
    validation: Annotated[float, Field(gt=0, le=0.5)] = define_option(
        0.15, "Validation fraction, for model selection and early stopping."
    )
    split: Literal["auto", "user", "prompt", "both"] = define_option(
        "auto", "How to split. auto: by user, or else by prompt. Use both if users voted on the same prompts."
    )
    personal: Literal["none", "votes", "checklist"] = define_option(
        "votes", "Personalization signal: none, the user's votes, or their votes and checklist reward."
    )
    head_width: PositiveInt = define_option(64, "Dimension of each shared and private token.")
    head_learning_rate: PositiveFloat = define_option(3e-4, "Learning rate of the fusion head.")
    barlow_weight: NonNegativeFloat = define_option(1e-3, "Weight of the Barlow Twins loss.")
    contrastive_weight: NonNegativeFloat = define_option(1e-4, "Weight of the supervised contrastive loss.")
