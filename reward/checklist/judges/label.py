"""The default judge. Unlike the paper's, it decodes nothing: a score is P(Yes) / (P(Yes) + P(No))."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Protocol, runtime_checkable

import numpy as np

from reward.chat import Chat
from reward.checklist.judges.protocol import JudgeCapabilities, JudgeInput, Verdict
from reward.checklist.judges.truncation import MAX_TOKENS, truncate_judge_input
from reward.checklist.prompts import JUDGE_ONE_CRITERION, PromptTemplate
from reward.errors import InputError
from reward.hashing import compute_hash
from reward.models.protocol import LabelModel, LabelReadings

ANSWER_LABELS = ("Yes", "No")
# Tokens reserved for a criterion. It is a constant so that truncation never depends on the criteria.
RESERVED_CRITERION_TOKENS = 512
JUDGE_BATCH_SIZE = 128
# From this size, a streamed batch ends with its query, so that a GPU starts while the rest is prepared.
STREAM_BATCH_SIZE = 16
CRITERION_CACHE_SIZE = 256
# The start of the part of the prompt that depends only on the criterion.
QUESTION_START = "Does the response meet the criterion"
PROFILE_SECTION = "{% if profile %}\n<user_profile>\n{{ profile }}\n</user_profile>\n{% endif %}\n"
JUDGE_PROFILE_LAST = PromptTemplate(
    JUDGE_ONE_CRITERION.source.replace(PROFILE_SECTION, "").replace(
        QUESTION_START, PROFILE_SECTION + QUESTION_START
    )
)
PROBE_INPUTS = (
    JudgeInput(
        profile="",
        query="Name a fruit.",
        response="An apple.",
        criteria=("The response names a fruit.", "The response is in French."),
    ),
    JudgeInput(
        profile="",
        query="What is 2 + 2?",
        response="I do not know.",
        criteria=("The response is correct.", "The response is short."),
    ),
)


@runtime_checkable
class _StreamingModel(Protocol):
    """A model that computes asynchronously, such as `TransformersModel`."""

    def stream_label_logprobs(
        self, batches: Iterable[Sequence[Chat]], labels: Sequence[str]
    ) -> list[LabelReadings]:
        """Return the result of `label_logprobs` for each batch."""


@dataclass(frozen=True)
class _LabelOutput:
    """The model's output for one input: the log-probabilities of Yes and No for each of K criteria."""

    logprobs_K2: np.ndarray
    failure: str | None
    truncated_fields: tuple[str, ...]


class LabelJudge:
    """Scores each criterion from the next-token probabilities of Yes and No.

    Each criterion has a separate prompt, so no score depends on another criterion. The prompts differ only
    at the end, and the model computes their shared prefix once.

    Args:
        model: A language model that returns log-probabilities.
        max_tokens: The maximum prompt length, capped at the model's context length.
        min_label_mass: The minimum of P(Yes) + P(No), averaged over a few probe inputs on first use. A single
            judgment fails if its probability mass is below a tenth of this.
        profile_last: Whether the profile follows the response in the prompt. A response is then computed
            once for all the users who rank it, but a profile once per response. The scores differ.
    """

    def __init__(
        self,
        model: LabelModel,
        max_tokens: int = MAX_TOKENS,
        min_label_mass: float = 0.1,
        profile_last: bool = False,
    ) -> None:
        self.profile_last = profile_last
        self._template = JUDGE_PROFILE_LAST if profile_last else JUDGE_ONE_CRITERION
        self.model = model
        self.min_label_mass = min_label_mass
        max_tokens = min(max_tokens, model.context_length)
        self._max_prefix_tokens = max_tokens - min(RESERVED_CRITERION_TOKENS, max_tokens // 4)
        self.capabilities = JudgeCapabilities(language_model=model)
        self.fingerprint = compute_hash(
            model.fingerprint, self._template.fingerprint, max_tokens, min_label_mass
        )
        self._is_validated = False

    def judge(self, inputs: Sequence[JudgeInput]) -> list[Verdict]:
        """Score each response on each of its criteria.

        Args:
            inputs: The responses to judge.

        Returns:
            One verdict per input, in order.

        Raises:
            InputError: If the model fails on the probe inputs, or is below `min_label_mass` on them.
        """
        if inputs and not self._is_validated:
            self._validate_model()
            self._is_validated = True

        return [self._build_verdict(output) for output in self._compute_logprobs(inputs)]

    def build_chats(self, judge_input: JudgeInput) -> tuple[list[Chat], tuple[str, ...]]:
        """Return the prompt for each criterion, and the names of the truncated fields."""
        render_prefix = partial(self._template, criterion="")
        fields, truncated_fields = truncate_judge_input(
            judge_input, render_prefix, self.model, self._max_prefix_tokens
        )
        [message] = render_prefix(**fields)
        prefix = message["content"].removesuffix(_render_question(""))
        chats: list[Chat] = []
        for criterion in judge_input.criteria:
            chats.append([{"role": "user", "content": prefix + _render_question(criterion)}])
        return chats, truncated_fields

    def release(self) -> None:
        """Free the model's weights until they are next needed."""
        self.model.release()

    def _build_verdict(self, output: _LabelOutput) -> Verdict:
        if output.failure:
            return Verdict(failure=output.failure, cuts=output.truncated_fields)
        yes_logprobs_K = output.logprobs_K2[:, 0]
        no_logprobs_K = output.logprobs_K2[:, 1]
        log_mass_K = np.logaddexp(yes_logprobs_K, no_logprobs_K)
        if (np.exp(log_mass_K) < self.min_label_mass / 10).any():
            return Verdict(failure="the judge answered neither Yes nor No", cuts=output.truncated_fields)
        scores_K = np.exp(yes_logprobs_K - log_mass_K)
        return Verdict(tuple(scores_K.tolist()), cuts=output.truncated_fields)

    def _compute_logprobs(self, inputs: Sequence[JudgeInput]) -> list[_LabelOutput]:
        # Ranks agree on a checklist by judging one response per call, so that call must not be streamed.
        streaming_model = self.model if isinstance(self.model, _StreamingModel) and len(inputs) > 1 else None
        batches = self._split_into_batches(inputs, STREAM_BATCH_SIZE if streaming_model else JUDGE_BATCH_SIZE)
        truncated_fields_by_index = {}

        def iterate_chats() -> Iterator[list[Chat]]:
            for indices in batches:
                batch_chats = []
                for index in indices:
                    chats, truncated_fields_by_index[index] = self.build_chats(inputs[index])
                    batch_chats += chats
                yield batch_chats

        if streaming_model:
            readings = streaming_model.stream_label_logprobs(iterate_chats(), ANSWER_LABELS)
        else:
            readings = [self.model.label_logprobs(chats, ANSWER_LABELS) for chats in iterate_chats()]

        outputs = {}
        for indices, (logprobs, failures_by_row) in zip(batches, readings, strict=True):
            start = 0
            for index in indices:
                stop = start + len(inputs[index].criteria)
                first_failure = next(filter(None, map(failures_by_row.get, range(start, stop))), None)
                logprobs_K2 = logprobs[start:stop].astype(np.float64)
                outputs[index] = _LabelOutput(logprobs_K2, first_failure, truncated_fields_by_index[index])
                start = stop
        return [outputs[index] for index in range(len(inputs))]

    def _split_into_batches(self, inputs: Sequence[JudgeInput], min_batch_size: int) -> list[list[int]]:
        """Return batches of indices, in which inputs that share a prefix are together where possible."""
        prefixes = [self._get_prefix_fields(judge_input) for judge_input in inputs]
        batches: list[list[int]] = []
        for index in sorted(range(len(inputs)), key=prefixes.__getitem__):
            batch = batches[-1] if batches else []
            shares_prefix = bool(batch) and prefixes[batch[-1]][:2] == prefixes[index][:2]
            if batch and len(batch) < (JUDGE_BATCH_SIZE if shares_prefix else min_batch_size):
                batch.append(index)
            else:
                batches.append([index])
        return batches

    def _get_prefix_fields(self, judge_input: JudgeInput) -> tuple[str, str, str]:
        if self.profile_last:
            return judge_input.query, judge_input.response, judge_input.profile
        return judge_input.profile, judge_input.query, judge_input.response

    def _validate_model(self) -> None:
        outputs = self._compute_logprobs(PROBE_INPUTS)
        if all(output.failure for output in outputs):
            raise InputError(
                f"{self.model.name} cannot judge: on a Yes/No prompt, {outputs[0].failure}. "
                'Check the model, or use judge_kind="one-call".'
            )
        logprobs = np.concatenate([output.logprobs_K2 for output in outputs])
        mean_mass = np.nanmean(np.exp(logprobs).sum(axis=1))
        if not mean_mass >= self.min_label_mass:  # also true for NaN
            raise InputError(
                f"{self.model.name} cannot judge: it puts only {mean_mass:.1%} of its probability on Yes and "
                f"No, below min_label_mass={self.min_label_mass}. Use an instruction-tuned model whose "
                'thinking can be disabled, or judge_kind="one-call".'
            )


@lru_cache(CRITERION_CACHE_SIZE)
def _render_question(criterion: str) -> str:
    """Return the end of the prompt, which is the same for every response."""
    [message] = JUDGE_ONE_CRITERION(profile="", query="", response="", criterion=criterion)
    return message["content"][message["content"].index(QUESTION_START) :]
