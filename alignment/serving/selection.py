"""Best-of-N and refinement for one request, with the upstream as the policy.

The algorithms are those of the commands, which block. They run in a thread for each request, sample through
the event loop and score in the reward's worker, so one request's sampling overlaps another's scoring.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Executor, Future
from functools import partial
from http import HTTPStatus

from starlette.exceptions import HTTPException

from alignment.inference.best_of_n import select_best_of_n
from alignment.inference.refinement import select_refinements
from alignment.inference.results import ChecklistItem, ScoredCompletion
from alignment.scoring.scorer import Scorer, Task
from alignment.serving.completions import disable_streaming, parse_first_choice, sum_usage
from alignment.serving.schemas import EXTENSION_KEY, SelectionOptions, SelectionReport
from alignment.serving.upstream import Upstream, UpstreamStatusError
from reward.chat import Chat
from reward.checklist.checklist import Criterion
from reward.checklist.prompts import with_profile
from reward.contract import RewardFunction
from reward.explanation import Explanation
from reward.hashing import derive_seed
from reward.models.backends.openai_messages import parse_generation
from reward.models.protocol import REFUSAL_FAILURE, Generation
from reward.serving.worker import RewardWorker
from reward.tool_use import JsonObject


class UpstreamSampler:
    """The `CompletionSampler` of one request. Create it in the event loop, and call it from another thread.

    Args:
        upstream: The policy's server.
        build_body: Returns the upstream request for a chat, with the client's sampling parameters.

    Attributes:
        samples: Each completion, with the upstream response that it came from, in order.
    """

    def __init__(self, upstream: Upstream, build_body: Callable[[Chat], JsonObject]) -> None:
        self.samples: list[tuple[Generation, JsonObject]] = []
        self._upstream = upstream
        self._build_body = build_body
        self._loop = asyncio.get_running_loop()
        self._futures: list[Future[JsonObject]] = []
        self._is_cancelled = False

    def is_within_limit(self, chat: Chat) -> bool:
        """Return True, because only the upstream knows its context length."""
        return True

    def generate_completions(self, prompts: Sequence[tuple[Chat, str]], n: int) -> list[list[Generation]]:
        """Sample `n` completions for each pair of a prompt and a profile."""
        return [self._sample_chat(with_profile(prompt, profile), n) for prompt, profile in prompts]

    def generate_continuations(self, chats: Sequence[Chat], attempt: int) -> list[Generation | None]:
        """Sample the next message of each chat, or None if the upstream rejects the longer chat."""
        generations: list[Generation | None] = []
        for chat in chats:
            try:
                generations += self._sample_chat(chat, 1)
            except UpstreamStatusError as error:
                if error.status != HTTPStatus.BAD_REQUEST:
                    raise
                generations.append(None)
        return generations

    def cancel_requests(self) -> None:
        """Abort the upstream requests in flight, and send no more."""
        self._is_cancelled = True
        for future in list(self._futures):
            future.cancel()

    def _sample_chat(self, chat: Chat, sample_count: int) -> list[Generation]:
        if self._is_cancelled:
            raise CancelledError
        shared_body = disable_streaming(self._build_body(chat))
        start_index = len(self._futures)
        # Not every server supports `n`, and some limit a seed to 32 bits.
        for sample_index in range(start_index, start_index + sample_count):
            body = dict(shared_body)
            if sample_index and body.get("seed") is not None:
                body["seed"] = derive_seed(body["seed"], sample_index) % 2**31
            coroutine = self._upstream.create_completion(body)
            self._futures.append(asyncio.run_coroutine_threadsafe(coroutine, self._loop))

        generations = []
        for future in self._futures[start_index:]:
            completion = future.result()
            generation = parse_generation(parse_first_choice(completion))
            if generation.failure not in (None, REFUSAL_FAILURE):
                raise HTTPException(HTTPStatus.BAD_GATEWAY, f"Sampling failed: {generation.failure}.")
            generations.append(generation)
            self.samples.append((generation, completion))
        return generations


class WorkerScorer(Scorer):
    """A scorer that can be called from any thread, because it runs its reward in the server's worker."""

    def __init__(self, scorer: Scorer, worker: RewardWorker) -> None:
        super().__init__(scorer.reward, scorer.checklist_reward, scorer.resources)
        self._worker = worker

    def replace_reward(self, reward: RewardFunction) -> Scorer:
        """Return a scorer for `reward` that uses the same worker."""
        return WorkerScorer(super().replace_reward(reward), self._worker)

    def explain(self, task_completions: Sequence[tuple[Task, str | Generation]]) -> list[Explanation]:
        """Score completions in the worker, and wait for the result."""
        return self._worker.submit_call(partial(super().explain, task_completions)).result()


async def select_completion(
    task: Task, options: SelectionOptions, sampler: UpstreamSampler, scorer: Scorer, executor: Executor
) -> JsonObject:
    """Run best-of-N or refinement.

    Args:
        task: The user's prompt, profile and checklist.
        options: The method.
        sampler: Samples from the upstream.
        scorer: Scores with the run's reward.
        executor: Provides the thread that the algorithm blocks in.

    Returns:
        The upstream's response for the selected candidate, with the usage of all candidates, and with a
        `SelectionReport` as `personal_align`.

    Raises:
        UpstreamStatusError: If the upstream answers with an error.
    """
    try:
        loop = asyncio.get_running_loop()
        candidates, generation = await loop.run_in_executor(
            executor, _run_method, task, options, sampler, scorer
        )
    finally:
        sampler.cancel_requests()

    generations, completions = zip(*sampler.samples, strict=True)
    selected_index = next((index for index, item in enumerate(generations) if item is generation), 0)
    selected = candidates[selected_index]
    report: SelectionReport = {
        "method": "best_of" if options.best_of else "refine",
        "profile": task.profile,
        "checklist": list(map(_build_checklist_item, task.checklist.criteria)),
        "reward": selected["reward"],
        "scores": selected["scores"],
        "failure": selected["failure"],
        "selected": selected_index,
        "candidates": candidates,
        "counts": dict(+scorer.counters.by_label),
    }
    return {**completions[selected_index], "usage": sum_usage(completions), EXTENSION_KEY: report}


def _build_checklist_item(item: Criterion) -> ChecklistItem:
    """Omit the fields that only the reward reads, such as a probe's weights."""
    return ChecklistItem(criterion=item.criterion, label=item.label, evidence=item.evidence, avoid=item.avoid)


def _run_method(
    task: Task, options: SelectionOptions, sampler: UpstreamSampler, scorer: Scorer
) -> tuple[list[ScoredCompletion], Generation | None]:
    """Return the candidates in sampling order, and the selected completion."""
    if options.refine:
        [refinement] = select_refinements([task], sampler, scorer, options.refine)
        return [refinement.result["draft"], *refinement.result["rewrites"]], refinement.generation
    [selection] = select_best_of_n([task], sampler, scorer, options.candidate_count)
    candidates = selection.result["candidates"]
    # A fusion or a mix has no criterion scores of its own.
    if scorer.checklist_reward is not None and not any(candidate["scores"] for candidate in candidates):
        checklist_scorer = scorer.replace_reward(scorer.checklist_reward)
        explanations = checklist_scorer.explain([(task, candidate["response"]) for candidate in candidates])
        for candidate, explanation in zip(candidates, explanations, strict=True):
            candidate["scores"] = [criterion["score"] for criterion in explanation.get("criteria", [])]
    return candidates, selection.generation
