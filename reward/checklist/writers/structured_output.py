"""Checklist generation with structured output: the model's completion is constrained to a JSON schema."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypedDict

from pydantic_core import from_json

from reward.chat import Chat
from reward.checklist.checklist import (
    LABELS,
    Checklist,
    Criterion,
    CriterionDict,
    Profile,
    deduplicate_criteria,
)
from reward.checklist.json_replies import extract_json_text
from reward.checklist.prompts import PromptTemplate
from reward.hashing import compute_hash, derive_seed
from reward.models.generation_shards import get_shard_size
from reward.models.protocol import Generation, GenerationRequest, LanguageModel, SamplingParams
from reward.models.truncation import truncate_fields
from reward.storage.cache import ResultCache

MAX_TOKENS = 8192
TOKENS_PER_CRITERION = 128
# The maximum length of a criterion's statement or evidence, in the first attempt and in the fallback.
MAX_FIELD_CHARACTERS = 200
FALLBACK_FIELD_CHARACTERS = 40
CRITERION_PREFIX = "The response "
SAMPLING_TEMPERATURE = 0.8

JsonSchema = dict[str, object]


class _CachedChecklist(TypedDict):
    criteria: list[CriterionDict]
    cuts: list[str]


def create_sampling_params(max_new_tokens: int, seed: int | None) -> SamplingParams:
    """Return greedy decoding if `seed` is None, else sampling, so that a retry can give another result."""
    temperature = 0.0 if seed is None else SAMPLING_TEMPERATURE
    return SamplingParams(max_new_tokens, temperature)


def build_checklist_schema(
    fields: Sequence[str], max_criteria: int, max_characters: int, *, require_prefix: bool = False
) -> JsonSchema:
    """Build the JSON schema of `{"criteria": [...]}`.

    Args:
        fields: The fields of `Criterion` that each item has, in order.
        max_criteria: The maximum number of items.
        max_characters: The maximum length of `criterion` and `evidence`.
        require_prefix: Whether `criterion` must be one sentence that starts with `CRITERION_PREFIX`.

    Returns:
        The schema.
    """
    # llama.cpp, SGLang and Ollama accept only anchored patterns, and no pattern beside a length limit.
    text_schema = {"type": "string", "minLength": 1, "maxLength": max_characters}
    body_length = max_characters - len(CRITERION_PREFIX) - 2
    sentence_pattern = rf'^{CRITERION_PREFIX}[a-z][^"\\\n]{{3,{body_length}}}[.]$'
    schemas_by_field = {
        "evidence": text_schema,
        "criterion": {"type": "string", "pattern": sentence_pattern} if require_prefix else text_schema,
        "avoid": {"type": "boolean"},
        "label": {"enum": list(LABELS)},
    }
    item_schema = _build_object_schema({name: schemas_by_field[name] for name in fields})
    array_schema = {"type": "array", "items": item_schema, "minItems": 1, "maxItems": max_criteria}
    return _build_object_schema({"criteria": array_schema})


def _build_object_schema(properties: dict[str, object]) -> JsonSchema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def parse_generated_criteria(generation: Generation, fields: Sequence[str]) -> tuple[Criterion, ...]:
    """Parse the criteria of a completion, even one that was truncated at the token limit.

    Args:
        generation: The model's completion.
        fields: The fields that an item must have to be complete.

    Returns:
        The distinct, complete criteria. Empty if the completion is invalid.
    """
    try:
        reply = from_json(extract_json_text(generation.text), allow_partial=not generation.finished)
        items = reply["criteria"]
        complete_items = [item for item in items if set(fields) <= set(item) and item["criterion"].strip()]
        return deduplicate_criteria(Criterion.model_validate(item) for item in complete_items)
    except ValueError, KeyError, TypeError, AttributeError:
        return ()


class StructuredChecklistGenerator:
    """Generates checklists from a language model and a prompt template.

    Args:
        model: The language model.
        prompt: The template. It receives `profile`, `max_criteria` and the caller's other variables.
        max_criteria: The maximum number of criteria in a checklist.
        fields: The fields of `Criterion` that the model writes, in order.
        require_prefix: Whether each criterion must be a sentence about "The response". Without this, small
            models write labels and identifiers instead.
        num_checklists: The number of checklists to sample from one prompt. Their criteria are concatenated.
    """

    def __init__(
        self,
        model: LanguageModel,
        prompt: PromptTemplate,
        max_criteria: int,
        fields: Sequence[str],
        *,
        require_prefix: bool = False,
        num_checklists: int = 1,
    ) -> None:
        self.require_prefix = require_prefix
        self.num_checklists = num_checklists
        self.model = model
        self.prompt = prompt
        self.max_criteria = max_criteria
        self.fields = tuple(fields)
        self._max_tokens = min(MAX_TOKENS, model.context_length)
        # The minimum of 3 leaves enough for the fallback's one short criterion at 4 tokens per character.
        self._max_new_tokens = min(TOKENS_PER_CRITERION * max(max_criteria, 3), self._max_tokens // 2)
        self.fingerprint = compute_hash(model.fingerprint, prompt.fingerprint, max_criteria, fields)
        if require_prefix or num_checklists > 1:
            self.fingerprint = compute_hash(self.fingerprint, require_prefix, num_checklists)

    def build_prompt(self, variables: dict[str, str]) -> tuple[Chat, tuple[str, ...]]:
        """Render the prompt, truncated so that the completion fits in the context.

        Args:
            variables: The template's variables, in the order in which they are truncated.

        Returns:
            The prompt, and the names of the variables that were truncated.
        """
        render_prompt = partial(self.prompt, max_criteria=self.max_criteria)

        def count_tokens(values: dict[str, str]) -> int:
            return self.model.count_tokens([render_prompt(**values)])[0]

        min_characters = dict.fromkeys(variables, self._max_tokens // 2)
        max_prompt_tokens = self._max_tokens - self._max_new_tokens
        values, truncated_fields = truncate_fields(variables, min_characters, count_tokens, max_prompt_tokens)
        return render_prompt(**values), truncated_fields

    def serialize_criteria(self, criteria: Sequence[Criterion]) -> str:
        """Return the completion that parses to `criteria`, formatted as constrained decoding produces it."""
        items = []
        for criterion in criteria:
            items.append({name: getattr(criterion, name) for name in self.fields})
        return json.dumps({"criteria": items}, ensure_ascii=False)

    def generate_checklists(
        self,
        profiles: Sequence[Profile | None],
        variables: Sequence[dict[str, str]],
        cache: ResultCache,
        seed: int | None = None,
    ) -> list[Checklist | None]:
        """Generate a checklist for each profile.

        Args:
            profiles: The users' profiles.
            variables: For each profile, the template's other variables.
            cache: The cache for generated checklists.
            seed: The sampling seed. If None, decoding is greedy.

        Returns:
            One checklist per profile. None where the profile is None or generation failed. An empty profile
            gives an empty checklist.
        """

        def get_cache_key(prompt_input: dict[str, str]) -> object:
            return self.fingerprint, seed, prompt_input

        inputs = []
        for profile, other_variables in zip(profiles, variables, strict=True):
            if profile is not None and profile.text:
                inputs.append({"profile": profile.text, **other_variables})
        compute_shard = partial(self._generate_records, seed=seed)
        shard_size = get_shard_size(self.model, len(inputs))
        records = iter(cache.get_or_compute("checklists", inputs, get_cache_key, compute_shard, shard_size))
        checklists: list[Checklist | None] = []
        for profile in profiles:
            if profile is None:
                checklists.append(None)
            else:
                checklists.append(_build_checklist(next(records), profile) if profile.text else Checklist(()))
        return checklists

    def _generate_records(
        self, inputs: list[dict[str, str]], seed: int | None
    ) -> list[_CachedChecklist | None]:
        """Generate each checklist. If no criterion can be parsed, fall back to one short criterion."""
        prompts = [self.build_prompt(variables) for variables in inputs]
        sampling_params = create_sampling_params(self._max_new_tokens, seed)
        if self.num_checklists > 1:
            sampling_params = replace(sampling_params, temperature=SAMPLING_TEMPERATURE)
        records: list[_CachedChecklist | None] = [None] * len(inputs)
        pending_indices = list(range(len(inputs)))
        for is_fallback in (False, True):
            if not pending_indices:
                break
            schema = self._build_schema(is_fallback)
            requests = []
            for index in pending_indices:
                chat, _ = prompts[index]
                requests.append(
                    GenerationRequest(
                        chat, self.num_checklists, seed=derive_seed(seed, inputs[index]), schema=schema
                    )
                )
            generations = self.model.generate(requests, sampling_params)

            retry_indices = []
            for index, samples in zip(pending_indices, generations, strict=True):
                _, truncated_fields = prompts[index]
                records[index] = self._parse_record(samples, truncated_fields, is_fallback)
                # A backend failure may be transient, so it must not cache a one-criterion fallback.
                if records[index] is None and not any(sample.failure for sample in samples):
                    retry_indices.append(index)
            pending_indices = retry_indices
        return records

    def _build_schema(self, is_fallback: bool) -> JsonSchema:
        if is_fallback:
            return build_checklist_schema(
                self.fields, 1, FALLBACK_FIELD_CHARACTERS, require_prefix=self.require_prefix
            )
        return build_checklist_schema(
            self.fields, self.max_criteria, MAX_FIELD_CHARACTERS, require_prefix=self.require_prefix
        )

    def _parse_record(
        self, samples: Sequence[Generation], truncated_fields: tuple[str, ...], is_fallback: bool
    ) -> _CachedChecklist | None:
        criteria: list[Criterion] = []
        is_truncated = is_fallback or not all(sample.finished for sample in samples)
        for sample in samples:
            # A server may ignore the schema's pattern and its maximum number of items.
            items = list(parse_generated_criteria(sample, self.fields))
            valid_items = [item for item in items if self._has_valid_prefix(item)][: self.max_criteria]
            is_truncated |= len(valid_items) < len(items)
            criteria += valid_items
        if not criteria or any(sample.failure for sample in samples):
            return None
        if is_truncated:
            truncated_fields = (*truncated_fields, "checklist")
        return {"criteria": [criterion.to_dict() for criterion in criteria], "cuts": list(truncated_fields)}

    def _has_valid_prefix(self, criterion: Criterion) -> bool:
        return not self.require_prefix or criterion.criterion.startswith(CRITERION_PREFIX)


def _build_checklist(record: _CachedChecklist | None, profile: Profile) -> Checklist | None:
    if record is None:
        return None
    criteria = tuple(Criterion(**item) for item in record["criteria"])
    return Checklist(criteria, profile.text, (*profile.cuts, *record["cuts"]))
