"""The record and the model card of an export. They contain no text from the run's data or options."""

from typing import TypedDict

from huggingface_hub import ModelCardData

from alignment.export.verification import Verification
from reward.checklist.prompts import PROFILE_PREFIX, PROFILE_SUFFIX

MODEL_CARD_TEMPLATE = """\
---
{metadata}
---

# Personalized policy

A fine-tune of {base_model}, trained with personal-align to follow a profile of each user's preferences.
The weights are stored in {dtype}, and need no adapter. The license of the base model applies.

## Prompt format

{profile_position}

```text
{profile_message}
```

The profiles are in `profiles.jsonl` of the training run, and `personal-align serve-policy` inserts them.

## Loading

```python
from transformers import pipeline

policy = pipeline("text-generation", "PATH_OF_THIS_DIRECTORY", dtype="{dtype}")
```

```sh
vllm serve PATH_OF_THIS_DIRECTORY --dtype {dtype}
```

A narrower dtype rounds the weights, which can undo part of the training.

## Verification

On {tokens} tokens of model-written sample text, with float32 arithmetic, the log-probabilities of these
weights differ from the trained policy's by {mean_error:.2g} nats on average, and by {max_error:.2g} at most.
The tolerance for the average is {tolerance:.2g}.

## Personal data

This directory has no profile, prompt, response or user ID. The weights were trained on users' data, and can
reproduce parts of it. Removing a user's influence requires retraining.
"""
SYSTEM_POSITION = "End the system message with the user's profile, after a blank line if it has other text:"
USER_TURN_POSITION = (
    "The chat template has no system role. Start the first user message with the user's profile, followed by "
    "a blank line:"
)


class ExportRecord(TypedDict):
    """The content of `export.json`.

    Attributes:
        format: The format version.
        source: The hash of the exported checkpoint's files (`Checkpoint.identity`).
        base_model: The Hub name of the pretrained model. None if it is a local directory, or is unavailable.
        dtype: The dtype of the stored weights.
        has_system_role: False if the profile belongs in the first user turn.
        verification: The measured error of the stored weights.
    """

    format: int
    source: str
    base_model: str | None
    dtype: str
    has_system_role: bool
    verification: Verification


def render_model_card(record: ExportRecord) -> str:
    """Return the `README.md` of an export."""
    base_model = record["base_model"]
    metadata = ModelCardData(
        base_model=base_model,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["personal-align", "trl"],
    )
    return MODEL_CARD_TEMPLATE.format(
        metadata=metadata.to_yaml(),
        base_model=f"`{base_model}`" if base_model else "a local model",
        dtype=record["dtype"],
        profile_position=SYSTEM_POSITION if record["has_system_role"] else USER_TURN_POSITION,
        profile_message=f"{PROFILE_PREFIX}PROFILE{PROFILE_SUFFIX}",
        **record["verification"],
    )
