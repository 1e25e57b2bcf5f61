"""The checklist writer and the one-call judge on the real llama.cpp, whose grammars enforce their schemas."""

import pytest

from reward.chat import parse_chat
from reward.checklist.judges import JudgeInput, OneCallJudge
from reward.checklist.writers.prompted import PromptedWriter
from reward.checklist.writers.protocol import ChecklistRequest, UserContext
from reward.checklist.writers.structured_output import build_checklist_schema
from reward.models.loading import load_model
from reward.models.protocol import GenerationRequest, SamplingParams
from reward.storage.cache import ResultCache


@pytest.fixture
def served_model(llama_server):
    return load_model(f"{llama_server.url}/v1")


def test_the_writer_gets_a_whole_sentence_under_its_full_schema(served_model, caplog):
    # So small a model copies its prompt's example, which is kept only for such a profile.
    user = UserContext(profile="This user prefers cheap trips and a cheerful tone.")
    request = ChecklistRequest(user, "Where should I go?")

    [checklist] = PromptedWriter(served_model, max_criteria=1).write([request], ResultCache())

    [item] = checklist.criteria
    assert item.criterion.startswith("The response ")
    assert item.criterion.endswith(".")
    assert len(item.criterion.split()) > 4
    assert checklist.cuts == ()
    assert not caplog.records


@pytest.mark.parametrize("require_prefix", [False, True])
@pytest.mark.parametrize(("max_criteria", "max_characters"), [(1, 40), (12, 200)])
def test_every_checklist_schema_compiles(served_model, caplog, require_prefix, max_criteria, max_characters):
    fields = ("evidence", "criterion", "avoid", "label")
    schema = build_checklist_schema(fields, max_criteria, max_characters, require_prefix=require_prefix)

    [[generation]] = served_model.generate(
        [GenerationRequest(parse_chat("Hi"), schema=schema)], SamplingParams(2)
    )

    assert generation.failure is None
    assert not caplog.records


def test_the_one_call_judge_gets_a_score_for_each_criterion(served_model):
    judge_input = JudgeInput("", "Tea?", "1. Boil.", ("The response is a list.", "The response is polite."))

    [verdict] = OneCallJudge(served_model).judge([judge_input])

    assert verdict.failure is None
    assert len(verdict.scores) == 2
