"""The forward passes of writing checklists, of `--reward auto` and of scoring.

The constants are typical lengths in tokens, of the prompts in `reward/checklist/prompts.py`, of what a model
writes for them, and of the texts that the quality floor derives from a response.
"""

from dataclasses import dataclass
from pathlib import Path

import torch

from alignment.config.arguments import RewardArguments
from alignment.estimate.data_profile import DataProfile
from alignment.estimate.hardware import Hardware
from alignment.estimate.models import ModelCost, ModelReader
from alignment.estimate.operations import (
    Operation,
    SamplingLoad,
    count_distinct_draws,
    list_generation_operations,
)
from alignment.scoring.auto import MIN_FUSION_PAIRS, SMALL_EXPERT
from alignment.training.workload import describe_reward
from reward.checklist.judges.distilled import split_teacher_option
from reward.checklist.judges.truncation import MAX_TOKENS
from reward.checklist.team_criteria import load_team_criteria
from reward.checklist.writers.catalog import DEFAULT_CATALOG, Catalog
from reward.checklist.writers.loading import CATALOG_SUFFIXES
from reward.checklist.writers.prompted import MAX_PROFILE_TOKENS
from reward.checklist.writers.structured_output import TOKENS_PER_CRITERION
from reward.data.documents import read_document
from reward.models.device import get_default_device
from reward.models.embedding import DEFAULT_EMBEDDING_MODEL
from reward.models.int8 import should_use_int8
from reward.quality.likelihood import LANGUAGE_MODEL, WINDOW_TOKENS
from reward.quality.prototypes import MULTILINGUAL_EMBEDDING_MODEL

# An embedder pads each batch to its longest text.
EMBEDDING_PADDING = 1.8
MAX_EMBEDDED_TOKENS = 256
MAX_NLI_TOKENS = 464
# A probe also embeds the first and the last words of a response that is longer than both.
PROBE_EDGE_TOKENS = 44
LISTED_PROFILE_TOKENS = 30
WRITTEN_PROFILE_TOKENS = 90
PROFILE_INSTRUCTION_TOKENS = 110
CHECKLIST_INSTRUCTION_TOKENS = 85  # Those after the query. The ones before it are a shared prefix.
WRITTEN_CRITERION_TOKENS = 45
WRITTEN_CRITERION_COUNT = 4
CRITERION_TOKENS = 18
NLI_CRITERION_TOKENS = 14
INT8_COMPUTE_FACTOR = 0.7
JUDGE_INSTRUCTION_TOKENS = 25
JUDGE_QUESTION_TOKENS = 14
SCORE_TOKENS = 6
# An expert is read at this fraction of its layers.
EXPERT_DEPTH = 0.75

FLOOR_PROTOTYPE_TOKENS = 3500
FLOOR_CLAUSE_TOKENS = 50
MAX_RELEVANCE_TOKENS = 115
MIN_TOKENS_FOR_TWO_WINDOWS = 65
# The fraction of responses whose relevance is tested with the language model too.
DOUBTFUL_FRACTION = 0.1


@dataclass(frozen=True)
class ScoringLoad:
    """Completions to score.

    Attributes:
        task_count: The number of pairs of a user and a prompt.
        completion_count: The number of distinct completions.
        completion_tokens: Their mean length.
        users_per_completion: The number of users that each is scored for.
    """

    task_count: float
    completion_count: float
    completion_tokens: float
    users_per_completion: float = 1


class RewardWork:
    """The operations of the reward that the options describe.

    Args:
        args: The reward options.
        data: The data.
        history_fraction: The fraction of the feedback that is not held out.
        reader: Reads the models' sizes.
        hardware: The device.

    Attributes:
        profile_tokens: The length of a profile.
        validation_pair_count: The number of pairs that `--reward auto` selects on.
        fits_fusion: Whether `--reward auto` has enough pairs to fit a fusion.

    Raises:
        InputError: If the catalog or the team criteria cannot be read.
    """

    def __init__(
        self,
        args: RewardArguments,
        data: DataProfile,
        history_fraction: float,
        reader: ModelReader,
        hardware: Hardware,
    ) -> None:
        self.args = args
        self._data = data
        self._history_fraction = history_fraction
        self._reader = reader
        self._hardware = hardware
        self._judge_name, _ = split_teacher_option(args.judge)
        self._judge = reader.read_model(self._judge_name)
        self._writer = args.writer or ("probe" if self._judge.is_nli_model else "prompted")
        self._catalog_size = 0
        if self._writer == "catalog" or Path(self._writer).suffix in CATALOG_SUFFIXES:
            path = DEFAULT_CATALOG if self._writer == "catalog" else self._writer
            self._catalog_size = len(read_document(path, Catalog))
        self._is_prompted = self._writer != "probe" and not self._catalog_size
        self._has_embedded_prototypes = False
        self._team_criterion_count = len(load_team_criteria(args.team_criteria or ()))

        vote_profile_tokens = WRITTEN_PROFILE_TOKENS if self._is_prompted else LISTED_PROFILE_TOKENS
        self.profile_tokens = vote_profile_tokens + data.stated_tokens
        self.validation_pair_count = 0.0
        if "auto" in args.reward:
            self.validation_pair_count = min(data.pair_count * history_fraction, args.auto_max_pairs)
        self.fits_fusion = self.validation_pair_count >= MIN_FUSION_PAIRS

    def list_profile_operations(self) -> list[Operation]:
        """Return the work of reading every user's history."""
        folds = self.args.history_folds
        history_sizes = [count * self._history_fraction for count in self._data.records_by_user]
        record_count = sum(min(size, folds * self.args.max_history) for size in history_sizes)
        response_count = record_count * self._data.responses_per_record
        if self._writer == "probe":
            return [self._embed_responses(response_count, self._data.compute_response_tokens(MAX_TOKENS))]
        if self._catalog_size:
            load = ScoringLoad(record_count, response_count, self._data.compute_response_tokens(MAX_TOKENS))
            return self._judge_responses(load, self._catalog_size)

        # Each user and the population have a profile for each fold, and one from all of their votes.
        record_tokens = self._data.last_message_tokens + 2 * self._data.compute_response_tokens(500)
        window_sizes = [min(self.args.population_size, sum(history_sizes))]
        window_sizes += [min(size, self.args.max_history) for size in history_sizes]
        prompt_tokens = 0.0
        for size in window_sizes:
            prompt_tokens += min(size * record_tokens, MAX_TOKENS)
            prompt_tokens += folds * min(size * (folds - 1) / folds * record_tokens, MAX_TOKENS)
        profile_count = len(window_sizes) * (folds + 1)
        length = prompt_tokens / profile_count + PROFILE_INSTRUCTION_TOKENS
        sampling = SamplingLoad(profile_count, 1, length, length, WRITTEN_PROFILE_TOKENS, MAX_PROFILE_TOKENS)
        return list_generation_operations(self._get_writer_model(), [sampling], self._hardware)

    def list_checklist_operations(self, task_count: float) -> list[Operation]:
        """Return the work of writing the checklists of `task_count` queries from existing profiles."""
        if not self._is_prompted:
            return []
        length = self.profile_tokens + self._data.prompt_tokens + CHECKLIST_INSTRUCTION_TOKENS
        completion_tokens = WRITTEN_CRITERION_TOKENS * self._count_written_criteria()
        max_new_tokens = TOKENS_PER_CRITERION * self.args.max_criteria
        load = SamplingLoad(
            task_count, self.args.num_checklists, length, length, completion_tokens, max_new_tokens
        )
        return list_generation_operations(self._get_writer_model(), [load], self._hardware)

    def list_selection_operations(self) -> list[Operation]:
        """Return the work of `--reward auto`, besides the profiles."""
        if not self.validation_pair_count:
            return []
        sampled_fraction = self.validation_pair_count / self._data.pair_count
        query_count = self._data.voted_query_count * sampled_fraction
        response_count = self.validation_pair_count * self._data.responses_per_record
        response_tokens = self._data.compute_response_tokens(MAX_TOKENS)
        user_load = ScoringLoad(query_count, response_count, response_tokens, self._data.users_per_response)
        # Each pair is also scored on the population's checklist, which has no stated criteria.
        population_load = ScoringLoad(
            query_count / user_load.users_per_completion, response_count, response_tokens
        )
        operations = self.list_checklist_operations(user_load.task_count + population_load.task_count)
        if not (self._catalog_size and self._judge.is_nli_model):  # These were judged for the profiles.
            operations += self._judge_responses(user_load, self._count_judged_criteria())
            operations += self._judge_responses(population_load, self._count_voted_criteria())
        return operations + [self._read_with_expert(model, user_load) for model in self._list_auto_experts()]

    def list_scoring_operations(self, load: ScoringLoad) -> list[Operation]:
        """Return the work of scoring completions. `auto` is assumed to select a fusion if it fits one."""
        experts = self._list_auto_experts()
        if not set(self.args.reward) <= {"auto", "checklist"}:
            uses = describe_reward(self.args).reward_models
            experts += [self._reader.read_model(use.shape.name) for use in uses if use.role == "expert"]
        operations = [self._read_with_expert(expert, load) for expert in experts]

        has_checklist = "auto" in self.args.reward or "checklist" in self.args.reward
        criterion_count = self._team_criterion_count + (self._count_judged_criteria() if has_checklist else 0)
        operations += self._judge_responses(load, criterion_count)
        if has_checklist and self._writer == "probe":
            operations.append(self._embed_responses(load.completion_count, load.completion_tokens))
        if self.args.quality_floor and (has_checklist or experts):
            operations += self._assess_quality(load)
        return operations

    def _get_writer_model(self) -> ModelCost:
        return self._judge if self._writer == "prompted" else self._reader.read_model(self._writer)

    def _count_written_criteria(self) -> int:
        return min(
            self.args.max_criteria, WRITTEN_CRITERION_COUNT, self._catalog_size or WRITTEN_CRITERION_COUNT
        )

    def _count_voted_criteria(self) -> int:
        """Return the criteria from votes that need the judge. Those of the probe writer do not."""
        return 0 if self._writer == "probe" else self._count_written_criteria() * self.args.num_checklists

    def _count_judged_criteria(self) -> float:
        return self._count_voted_criteria() + (self._data.stated_criteria if self.args.open_criteria else 0)

    def _list_auto_experts(self) -> list[ModelCost]:
        if not self.fits_fusion:
            return []
        is_judge_shared = self._judge.shape.parameter_count and not self._judge.uses_vllm
        default_name = self._judge_name if is_judge_shared and not self._judge.is_nli_model else SMALL_EXPERT
        return [self._reader.read_model(name) for name in self.args.auto_experts or [default_name]]

    def _read_with_expert(self, expert: ModelCost, load: ScoringLoad) -> Operation:
        prompt_count = load.task_count / load.users_per_completion
        if not expert.shares_prefixes:
            prompt_count = load.completion_count
        tokens = prompt_count * self._data.prompt_tokens + load.completion_count * load.completion_tokens
        context_tokens = self._data.prompt_tokens + load.completion_tokens / 2
        return Operation(expert, tokens, context_tokens, compute_factor=EXPERT_DEPTH)

    def _embed_responses(self, response_count: float, response_tokens: float) -> Operation:
        length = min(response_tokens, MAX_EMBEDDED_TOKENS)
        edge_tokens = PROBE_EDGE_TOKENS if length > PROBE_EDGE_TOKENS else 0
        embedder = self._reader.read_model(DEFAULT_EMBEDDING_MODEL)
        return Operation(embedder, response_count * (length + edge_tokens) * EMBEDDING_PADDING, length)

    def _judge_responses(self, load: ScoringLoad, criterion_count: float) -> list[Operation]:
        if not criterion_count:
            return []
        if self._judge.is_nli_model:
            return [self._classify_responses(load, criterion_count)]

        row_count = load.completion_count * load.users_per_completion
        prefix_tokens = self.profile_tokens + self._data.prompt_tokens
        row_tokens = load.completion_tokens + JUDGE_INSTRUCTION_TOKENS
        length = prefix_tokens + row_tokens + criterion_count * CRITERION_TOKENS
        if self.args.judge_kind == "one-call":
            new_tokens = length - prefix_tokens * (1 - load.task_count / max(1, row_count))
            score_tokens = SCORE_TOKENS * criterion_count
            sampling = SamplingLoad(row_count, 1, length, new_tokens, score_tokens, int(score_tokens))
            return list_generation_operations(self._judge, [sampling], self._hardware)
        question_count = row_count * criterion_count
        tokens = question_count * (CRITERION_TOKENS + JUDGE_QUESTION_TOKENS)
        if self._judge.shares_prefixes:
            tokens += load.task_count * prefix_tokens + row_count * row_tokens
        else:
            tokens += question_count * (prefix_tokens + row_tokens)
        return [Operation(self._judge, tokens, length, logit_tokens=question_count)]

    def _classify_responses(self, load: ScoringLoad, criterion_count: float) -> Operation:
        """Return the work of an NLI judge, which reads a response once for each distinct criterion."""
        judgment_count = criterion_count * load.users_per_completion
        if self._catalog_size and load.users_per_completion > 1:
            judgment_count = max(criterion_count, count_distinct_draws(self._catalog_size, judgment_count))
        length = min(load.completion_tokens, MAX_NLI_TOKENS) + NLI_CRITERION_TOKENS
        device = torch.device("cuda") if self._hardware.gpu_bytes else get_default_device()
        uses_int8 = should_use_int8(self.args.judge_dtype, device, self._judge.shape.hidden_size)
        tokens = load.completion_count * judgment_count * length
        return Operation(self._judge, tokens, length, compute_factor=INT8_COMPUTE_FACTOR if uses_int8 else 1)

    def _assess_quality(self, load: ScoringLoad) -> list[Operation]:
        """Return the floor's work: it embeds each sentence and the start, and reads one or two windows."""
        count = load.completion_count
        length = load.completion_tokens
        sentence_tokens = count * (length * EMBEDDING_PADDING + FLOOR_CLAUSE_TOKENS)
        if not self._has_embedded_prototypes:
            self._has_embedded_prototypes = True
            sentence_tokens += FLOOR_PROTOTYPE_TOKENS
        start_tokens = min(length, MAX_RELEVANCE_TOKENS)
        window_count = 1 + (length >= MIN_TOKENS_FOR_TWO_WINDOWS) + 2 * DOUBTFUL_FRACTION
        window_tokens = count * window_count * min(length, WINDOW_TOKENS)
        read_model = self._reader.read_model
        return [
            Operation(read_model(MULTILINGUAL_EMBEDDING_MODEL), sentence_tokens),
            Operation(read_model(DEFAULT_EMBEDDING_MODEL), count * start_tokens / 2, start_tokens),
            Operation(read_model(LANGUAGE_MODEL), window_tokens, logit_tokens=window_tokens),
        ]
