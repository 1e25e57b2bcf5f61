"""Sampling of a policy's completions, with a user's profile in the system message."""

from collections.abc import Iterable, Sequence
from itertools import chain

from alignment.config.arguments import SamplingArguments
from alignment.run.counters import RunCounter
from alignment.run.resources import RunResources
from alignment.run.usage import Stage, measure_stage
from alignment.scoring.scorer import Task
from reward.chat import Chat, get_prompt_key
from reward.checklist.prompts import with_profile
from reward.checklist.writers.probe_fitting import center_ratings
from reward.data.history import PreferenceHistory, PreferenceWindow
from reward.errors import JudgmentError
from reward.hashing import compute_hash, derive_seed
from reward.models.generation_shards import get_shard_size
from reward.models.message_formats import has_tool_use
from reward.models.protocol import (
    REFUSAL_FAILURE,
    Generation,
    GenerationDict,
    GenerationRequest,
    LanguageModel,
    SamplingParams,
)
from reward.models.truncation import MAX_CHARACTERS_PER_TOKEN
from reward.tool_use import parse_completion

MAX_FEW_SHOT_EXAMPLES = 4
# A user's prompts take their examples from this many selections, each of which the policy computes once.
FEW_SHOT_SELECTION_COUNT = 4


def select_few_shot_examples(preferences: PreferenceWindow, seed: int) -> list[Chat]:
    """Select few-shot examples from the completions that a user chose or rated up, and never rejected.

    Args:
        preferences: The user's history.
        seed: Determines the selection and its order.

    Returns:
        At most `MAX_FEW_SHOT_EXAMPLES` chats with distinct prompts. Each is the prompt's last message and
        the chosen completion.
    """
    rejected_texts = {preference.rejected for preference in preferences.items}
    liked: list[tuple[Chat, str]] = []
    for rating, value in zip(preferences.ratings, center_ratings(preferences.ratings), strict=True):
        if value > 0:
            liked.append((rating.prompt, rating.response))
    liked += [(preference.prompt, preference.chosen) for preference in preferences.items]

    examples_by_prompt: dict[str, Chat] = {}
    for prompt, completion in liked:
        # An example's tool calls and results would refer to tools that the prompt does not define.
        request = {"role": prompt[-1]["role"], "content": prompt[-1]["content"]}
        example = [request, *parse_completion(completion)]
        if completion not in rejected_texts and completion.strip() and not has_tool_use(example):
            examples_by_prompt[get_prompt_key(prompt)] = example
    prompt_keys = sorted(examples_by_prompt, key=lambda prompt_key: compute_hash(seed, prompt_key))
    return [examples_by_prompt[prompt_key] for prompt_key in prompt_keys[:MAX_FEW_SHOT_EXAMPLES]]


def insert_few_shot_examples(chat: Chat, examples: Sequence[Chat]) -> Chat:
    """Return `chat` with the messages of `examples` after its system message, or first if it has none."""
    index = 1 if chat[0]["role"] == "system" else 0
    return [*chat[:index], *chain.from_iterable(examples), *chat[index:]]


class Sampler:
    """Samples from a policy, with deterministic seeds, caching and counting.

    Args:
        policy: The model to sample from.
        settings: The length limits, `temperature` and `top_k`.
        seed: The base seed, from which each request's seed is derived.
        resources: The run's cache, counters and model memory. Defaults to new ones, in memory.

    Attributes:
        limit: The maximum number of prompt tokens: `max_prompt_tokens`, or fewer if the context length
            would not leave `max_new_tokens`.
    """

    def __init__(
        self,
        policy: LanguageModel,
        settings: SamplingArguments,
        seed: int,
        resources: RunResources | None = None,
    ) -> None:
        self.policy = policy
        self.settings = settings
        self.seed = seed
        self.resources = resources or RunResources()
        self.cache = self.resources.cache
        self.counters = self.resources.counters
        self.max_prompt_length = min(
            settings.max_prompt_tokens, policy.context_length - settings.max_new_tokens
        )

    def is_within_limit(self, chat: Chat) -> bool:
        """Return whether `chat` has at most the maximum number of prompt tokens."""
        character_count = sum(len(message["content"]) for message in chat)
        if character_count > self.max_prompt_length * MAX_CHARACTERS_PER_TOKEN:
            return False
        return self.policy.count_tokens([chat])[0] <= self.max_prompt_length

    def filter_by_prompt_length(self, tasks: Iterable[Task | None]) -> list[Task]:
        """Drop, and count, the tasks whose prompt is too long.

        Args:
            tasks: The result of `Scorer.build_tasks`. None is skipped without being counted again.

        Returns:
            The remaining tasks.
        """
        valid_tasks = [task for task in tasks if task is not None]
        filtered_tasks = [task for task in valid_tasks if self.is_within_limit(task.chat)]
        self.counters.add(RunCounter.PROMPTS_TOO_LONG, len(valid_tasks) - len(filtered_tasks))
        return filtered_tasks

    def generate_continuations(self, chats: Sequence[Chat], attempt: int) -> list[Generation]:
        """Sample the next message of each chat.

        Args:
            chats: Complete inputs. No profile is added.
            attempt: Part of the seed, so that a repeated chat gets a new sample.

        Returns:
            One completion for each chat.

        Raises:
            JudgmentError: If a server fails to return a completion.
        """
        requests = [GenerationRequest(chat, 1, derive_seed(self.seed, attempt, chat)) for chat in chats]
        return [completion for [completion] in self._generate_with_cache(requests)]

    def generate_completions(self, prompts: Sequence[tuple[Chat, str]], n: int) -> list[list[Generation]]:
        """Sample completions with common random numbers.

        A prompt has the same seed for every profile and policy, so differences between those are not
        sampling noise.

        Args:
            prompts: Pairs of a prompt and a profile.
            n: The number of completions for each pair.

        Returns:
            `n` completions for each pair.

        Raises:
            JudgmentError: If a server fails to return a completion.
        """
        requests = [
            GenerationRequest(with_profile(prompt, profile), n, derive_seed(self.seed, prompt))
            for prompt, profile in prompts
        ]
        return self._generate_with_cache(requests)

    def generate_candidates(
        self, tasks: Sequence[Task], history: PreferenceHistory, num_samples: int, guided_share: float
    ) -> list[list[Generation]]:
        """Sample candidates for training, some of them with few-shot examples that the user chose.

        A policy that ignores profiles rarely samples what a user prefers, and then no pair can teach it.

        Args:
            tasks: The queries with their profiles.
            history: The source of the few-shot examples.
            num_samples: The number of candidates for each task.
            guided_share: The fraction of them to sample with examples, for a user who has any.

        Returns:
            `num_samples` completions for each task, with the guided ones last.

        Raises:
            JudgmentError: If a server fails to return a completion.
        """
        guided_count = round(num_samples * guided_share)
        requests = []
        task_indices = []
        for index, task in enumerate(tasks):
            for request in self._build_candidate_requests(task, history, num_samples, guided_count):
                requests.append(request)
                task_indices.append(index)

        candidates: list[list[Generation]] = [[] for _ in tasks]
        for index, completions in zip(task_indices, self._generate_with_cache(requests), strict=True):
            candidates[index] += completions
        return candidates

    def _build_candidate_requests(
        self, task: Task, history: PreferenceHistory, num_samples: int, guided_count: int
    ) -> list[GenerationRequest]:
        chat = task.chat
        seed = derive_seed(self.seed, task.query)
        examples = []
        if guided_count:
            preferences = history.get_user_history(task.query.user_id, task.query.prompt)
            selection_seed = derive_seed(self.seed, seed % FEW_SHOT_SELECTION_COUNT)
            examples = select_few_shot_examples(preferences, selection_seed)
            examples = self._filter_examples_by_length(chat, examples)
        if not examples:
            guided_count = 0
        unguided_request = GenerationRequest(chat, num_samples - guided_count, seed)
        guided_request = GenerationRequest(insert_few_shot_examples(chat, examples), guided_count, seed + 1)
        return [request for request in (unguided_request, guided_request) if request.n]

    def _filter_examples_by_length(self, chat: Chat, examples: list[Chat]) -> list[Chat]:
        """Add examples in order, skipping each one that would make the prompt too long."""
        filtered_examples: list[Chat] = []
        for example in examples:
            if self.is_within_limit(insert_few_shot_examples(chat, [*filtered_examples, example])):
                filtered_examples.append(example)
        self.counters.add(RunCounter.FEW_SHOT_EXAMPLES_TOO_LONG, len(examples) - len(filtered_examples))
        return filtered_examples

    @measure_stage(Stage.SAMPLING)
    def _generate_with_cache(self, requests: list[GenerationRequest]) -> list[list[Generation]]:
        params = SamplingParams(self.settings.max_new_tokens, self.settings.temperature, self.settings.top_k)
        server_errors: list[str] = []

        def compute_batch(batch: list[GenerationRequest]) -> list[list[GenerationDict] | None]:
            cache_values: list[list[GenerationDict] | None] = []
            for completions in self.policy.generate(batch, params):
                errors = _get_server_errors(completions)
                server_errors.extend(errors)
                # None is not cached, so the next run retries the request.
                cache_values.append(None if errors else [completion.to_dict() for completion in completions])
            return cache_values

        def get_cache_key(request: GenerationRequest) -> object:
            return self.policy.fingerprint, params, request

        self.resources.memory.activate(self.policy)
        shard_size = get_shard_size(self.policy, len(requests))
        results = self.cache.get_or_compute(
            "samples", requests, get_cache_key, compute_batch, shard_size, _get_prefix_order
        )
        if server_errors:
            raise JudgmentError(
                f"{len(server_errors)} responses could not be sampled: {server_errors[0]}. "
                "The others are cached: run the same command to resume."
            )

        completions_by_request = []
        for stored_completions in results:
            completions_by_request.append([Generation(**stored) for stored in stored_completions])
        self._count_completions(list(chain.from_iterable(completions_by_request)))
        return completions_by_request

    def _count_completions(self, completions: Sequence[Generation]) -> None:
        refused_count = sum(1 for completion in completions if completion.failure)
        unfinished_count = sum(1 for completion in completions if not completion.finished)
        self.counters.add(RunCounter.COMPLETIONS_REFUSED, refused_count)
        self.counters.add(RunCounter.COMPLETIONS_SAMPLED, len(completions))
        self.counters.add(RunCounter.COMPLETIONS_UNFINISHED, unfinished_count)


def _get_prefix_order(request: GenerationRequest) -> tuple[int, list[str]]:
    """Return a sort key that puts requests with the same profile and examples in the same batch."""
    return request.n, [message["content"] for message in request.chat]


def _get_server_errors(completions: Sequence[Generation]) -> list[str]:
    """Return the failures other than refusals. A refusal is the policy's output, not an error."""
    return [
        completion.failure
        for completion in completions
        if completion.failure and completion.failure != REFUSAL_FAILURE
    ]
