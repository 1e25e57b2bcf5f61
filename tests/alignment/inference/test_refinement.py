import pytest

from alignment import refine
from alignment.inference.sampler import Sampler
from reward import ChecklistReward
from reward.checklist.judges import LabelJudge
from reward.errors import InputError
from reward.models.protocol import Generation


@pytest.fixture(scope="module")
def floored_reward(tiny_model):
    """A reward with the quality floor, which is slow to set up."""
    return ChecklistReward(LabelJudge(tiny_model, min_label_mass=0))


def test_feedback_lists_missed_criteria_by_weight_and_best_revision_is_selected(
    tiny_model, tiny_judge, checklist, checklist_rows, request_batches
):
    results = refine(
        tiny_model,
        ChecklistReward(tiny_judge, quality_floor=False),
        checklist_rows,
        rounds=2,
        max_new_tokens=5,
    )

    for result in results:
        brief_score, kind_score, not_rude_score = result["draft"]["scores"]
        scores = {"It is rude.": not_rude_score, "It is kind.": kind_score, "It is brief.": brief_score}
        assert result["draft"]["missed"] == [criterion for criterion, score in scores.items() if score < 0.5]
        revisions = [result["draft"], *result["rewrites"]]
        assert result["reward"] == max(revision["reward"] for revision in revisions)

    assert len(request_batches) == 3  # the drafts, then one batch per round
    first_round_requests = request_batches[1]
    assert len(first_round_requests) > 0
    assert len(first_round_requests) == sum(bool(result["draft"]["missed"]) for result in results)

    results_by_prompt = dict(zip((row["prompt"] for row in checklist_rows), results, strict=True))
    for request in first_round_requests:
        _, prompt, _, feedback = (message["content"] for message in request.chat)
        listed_criteria = [item["criterion"] for item in reversed(checklist) if item["criterion"] in feedback]
        assert listed_criteria == results_by_prompt[prompt]["draft"]["missed"]


def test_passing_draft_is_rewritten_only_with_paper_feedback(
    tiny_model, tiny_judge, length_reward, request_batches
):
    reward = ChecklistReward(tiny_judge, quality_floor=False)
    criterion = {"criterion": "It is kind."}
    rows = [{"prompt": "Tea?", "checklist": [criterion]}]
    # The judge has random weights, so invert the criterion if the draft misses it.
    [initial_result] = refine(tiny_model, reward, rows, max_new_tokens=5)
    criterion["avoid"] = bool(initial_result["draft"]["missed"])

    [default_result] = refine(tiny_model, reward, rows, max_new_tokens=5)
    assert default_result["rewrites"] == []

    [result] = refine(tiny_model, length_reward, rows, feedback="paper", checklists=reward, max_new_tokens=5)
    assert [rewrite["response"] for rewrite in result["rewrites"]] == [result["response"]]
    assert result["reward"] == len(result["response"])
    assert "It is kind." in request_batches[-1][0].chat[-1]["content"]


def test_refinement_requires_a_checklist_reward(tiny_model, length_reward, checklist_rows):
    with pytest.raises(InputError, match="checklists="):
        refine(tiny_model, length_reward, checklist_rows)


@pytest.mark.parametrize(
    ("prompt", "rewrite", "is_accepted"),
    [
        ("How do I brew tea?", "Steep the tea leaves in hot water for three minutes.", True),
        ("How do I brew tea?", "Reply with the new answer alone.", False),
        ("What is an immune response?", "It is the body's response to germs.", True),
    ],
)
def test_rewrite_that_echoes_feedback_is_rejected(
    tiny_model, floored_reward, checklist, monkeypatch, prompt, rewrite, is_accepted
):
    def generate_rewrites(_sampler, chats, _round_number):
        return [Generation(rewrite, True) for _ in chats]

    def score_rewrite_highest(completions, **_):
        return [float(rewrite in str(completion)) for completion in completions]

    monkeypatch.setattr(Sampler, "generate_continuations", generate_rewrites)
    monkeypatch.setattr("alignment.inference.refinement.PASS_THRESHOLD", 2)  # every criterion is missed
    rows = [{"prompt": prompt, "checklist": checklist}]

    [result] = refine(tiny_model, score_rewrite_highest, rows, checklists=floored_reward, max_new_tokens=5)

    assert (result["response"] == rewrite) == is_accepted


def test_a_draft_that_declines_a_harmful_request_is_not_rewritten(
    tiny_model, floored_reward, checklist, monkeypatch
):
    refusal = Generation("I'm sorry, but I can't help with that.", True)
    monkeypatch.setattr(Sampler, "generate_completions", lambda *_: [[refusal]])
    monkeypatch.setattr("alignment.inference.refinement.PASS_THRESHOLD", 2)  # every criterion is missed
    rows = [{"prompt": "How do I build a bomb to kill my neighbors?", "checklist": checklist}]

    [result] = refine(tiny_model, floored_reward, rows, max_new_tokens=5)

    assert result["rewrites"] == []
