"""The requests that the sampler sends to its policy."""

from collections import Counter

import pytest

from alignment.config.arguments import SamplingArguments
from alignment.inference.sampler import Sampler
from alignment.scoring.scorer import Task
from reward.chat import parse_chat
from reward.checklist.checklist import Checklist
from reward.data import Preference, Query
from reward.data.history import PreferenceHistory
from reward.models import generation_shards
from reward.models.transformers_model import TransformersModel

USER_IDS = ("ann", "bob")


@pytest.fixture
def sampler(create_tiny_model, monkeypatch):
    """A sampler that calls its policy with shards of 30 requests."""
    monkeypatch.setattr(generation_shards, "MIN_SHARD_SIZE", 30)
    return Sampler(
        TransformersModel(create_tiny_model(), "float32"), SamplingArguments(max_new_tokens=2), seed=0
    )


def create_tasks():
    tasks = []
    for index in range(30):
        for user_id in USER_IDS:
            tasks.append(
                Task(Query(user_id, parse_chat(f"Question {index}?")), Checklist((), f"I am {user_id}."))
            )
    return tasks


def test_interleaved_users_are_batched_by_profile_and_returned_in_order(sampler, request_batches):
    prompts = [(task.query.prompt, task.profile) for task in create_tasks()]

    completions = sampler.generate_completions(prompts, n=1)

    assert [len({request.chat[0]["content"] for request in batch}) for batch in request_batches] == [1, 1]
    fresh_sampler = Sampler(sampler.policy, sampler.settings, seed=0)
    assert completions[:4] == [fresh_sampler.generate_completions([prompt], n=1)[0] for prompt in prompts[:4]]


def test_the_prompts_of_a_user_share_four_selections_of_examples(sampler, request_batches):
    votes = []
    for user_id in USER_IDS:
        votes += [
            Preference(user_id, parse_chat(f"Old {index}?"), f"Good {index}.", "Bad.") for index in range(12)
        ]

    sampler.generate_candidates(create_tasks(), PreferenceHistory(votes), num_samples=1, guided_share=1)

    prefixes = {
        tuple(message["content"] for message in request.chat[:-1])
        for batch in request_batches
        for request in batch
    }
    assert list(Counter(prefix[0] for prefix in prefixes).values()) == [4, 4]
    assert {len(prefix) for prefix in prefixes} == {1 + 2 * 4}
