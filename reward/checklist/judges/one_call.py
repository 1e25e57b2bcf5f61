"""The paper's judge: one generation has every criterion's score, from 1 to 10."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from reward.checklist.json_replies import extract_json_text
from reward.checklist.judges.protocol import JudgeCapabilities, JudgeInput, Verdict
from reward.checklist.judges.truncation import MAX_TOKENS, truncate_judge_input
from reward.checklist.prompts import JUDGE_ALL_CRITERIA
from reward.hashing import compute_hash
from reward.models.protocol import Generation, GenerationRequest, LanguageModel, SamplingParams

TOKENS_PER_SCORE = 12  # `"100": 10, ` at one token per character
# The braces, and the code fence and indentation of a server that does not enforce the schema.
FRAME_TOKENS = 24


class OneCallJudge:
    """Generates all of a response's scores as one JSON object. It needs no log-probabilities.

    Args:
        model: The language model.
        max_tokens: The maximum length of prompt and completion, capped at the model's context length.
    """

    def __init__(self, model: LanguageModel, max_tokens: int = MAX_TOKENS) -> None:
        self.model = model
        self._max_tokens = min(max_tokens, model.context_length)
        self.capabilities = JudgeCapabilities(language_model=model)
        self.fingerprint = compute_hash(model.fingerprint, JUDGE_ALL_CRITERIA.fingerprint, self._max_tokens)

    def judge(self, inputs: Sequence[JudgeInput]) -> list[Verdict]:
        """Return one verdict per input, with the generated scores mapped from [1, 10] to [0, 1]."""
        verdicts_by_index: dict[int, Verdict] = {}
        # A batch shares `max_new_tokens`. Grouping by criterion count stops a long checklist from causing
        # the truncation of another input.
        for criterion_count in {len(judge_input.criteria) for judge_input in inputs}:
            indices = [index for index, item in enumerate(inputs) if len(item.criteria) == criterion_count]
            verdicts = self._judge_batch([inputs[index] for index in indices], criterion_count)
            verdicts_by_index.update(zip(indices, verdicts, strict=True))
        return [verdicts_by_index[index] for index in range(len(inputs))]

    def release(self) -> None:
        """Free the model's weights until they are next needed."""
        self.model.release()

    def _judge_batch(self, inputs: list[JudgeInput], criterion_count: int) -> list[Verdict]:
        max_new_tokens = TOKENS_PER_SCORE * criterion_count + FRAME_TOKENS
        max_prompt_tokens = self._max_tokens - max_new_tokens
        schema = _create_scores_model(criterion_count).model_json_schema()
        requests = []
        truncated_fields_per_input = []
        for judge_input in inputs:
            render_prompt = partial(JUDGE_ALL_CRITERIA, criteria=judge_input.criteria)
            fields, truncated_fields = truncate_judge_input(
                judge_input, render_prompt, self.model, max_prompt_tokens
            )
            requests.append(GenerationRequest(render_prompt(**fields), schema=schema))
            truncated_fields_per_input.append(truncated_fields)

        generations = self.model.generate(requests, SamplingParams(max_new_tokens))
        return [
            _parse_verdict(generation, criterion_count, truncated_fields)
            for [generation], truncated_fields in zip(generations, truncated_fields_per_input, strict=True)
        ]


@cache
def _create_scores_model(criterion_count: int) -> type[BaseModel]:
    """Return the pydantic model of `{"1": score, "2": score, ...}`."""
    fields: dict[str, Any] = {}
    for number in range(1, criterion_count + 1):
        fields[str(number)] = (int, Field(ge=1, le=10))
    return create_model("Scores", __config__=ConfigDict(extra="forbid", strict=True), **fields)


def _parse_verdict(
    generation: Generation, criterion_count: int, truncated_fields: tuple[str, ...]
) -> Verdict:
    if generation.failure:
        return Verdict(failure=generation.failure, cuts=truncated_fields)
    try:
        parsed = _create_scores_model(criterion_count).model_validate_json(extract_json_text(generation.text))
    except ValidationError:
        cause = "not the scores asked for" if generation.finished else "cut off"
        return Verdict(failure=f"the judge's reply was {cause}", cuts=truncated_fields)
    scores = tuple((score - 1) / 9 for score in parsed.model_dump().values())
    return Verdict(scores, cuts=truncated_fields)
