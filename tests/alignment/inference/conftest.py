import pytest

from reward.models.transformers_model import TransformersModel


@pytest.fixture
def checklist():
    """Three criteria, in ascending order of weight."""
    return [
        {"criterion": "It is brief.", "label": "Optional"},
        {"criterion": "It is kind.", "label": "Important"},
        {"criterion": "It is rude.", "label": "Essential", "avoid": True},
    ]


@pytest.fixture
def checklist_rows(checklist):
    """Three rows with an explicit checklist and profile."""
    prompts = ("Tea?", "Rice?", "Jam?")
    return [{"prompt": prompt, "checklist": checklist, "profile": "Likes tea."} for prompt in prompts]


@pytest.fixture
def length_reward():
    """A reward function, named "compute_length", that returns each completion's character count."""

    def compute_length(completions, **_):
        return [len(completion[0]["content"]) for completion in completions]

    return compute_length


@pytest.fixture
def request_batches(monkeypatch):
    """The requests of each call to `TransformersModel.generate`."""
    batches = []
    original_generate = TransformersModel.generate

    def record_and_generate(model, requests, sampling_params):
        batches.append(requests)
        return original_generate(model, requests, sampling_params)

    monkeypatch.setattr(TransformersModel, "generate", record_and_generate)
    return batches
