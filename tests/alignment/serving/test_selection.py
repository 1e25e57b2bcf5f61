from dataclasses import replace

import pytest
from fastapi.responses import JSONResponse

from alignment.run.counters import RunCounter
from reward import load_reward
from reward.saving.loading import load_rewards

LIST_ANSWER = "1. Boil.\n2. Steep.\n3. Pour."
QUESTION_ANSWER = "Which tea do you have?"


def alternate_answers(upstream, *answers):
    """Make llama.cpp give these answers in turn."""

    def set_grammar(body):
        answer = answers[(len(upstream.bodies) - 1) % len(answers)]
        body["grammar"] = 'root ::= "{}"'.format(answer.replace("\n", "\\n"))

    upstream.respond = set_grammar


def test_best_of_n_selects_by_the_reward_of_each_user(server, upstream, run):
    alternate_answers(upstream, LIST_ANSWER, QUESTION_ANSWER)
    reward = load_reward(run, history=run / "feedback.jsonl")

    for user_id, expected in [("likes-lists", LIST_ANSWER), ("likes-questions", QUESTION_ANSWER)]:
        completion = server.create_completion(user_id, seed=1, extra_body={"personal_align": {"best_of": 2}})
        report = completion.personal_align
        responses = [candidate["response"] for candidate in report["candidates"]]

        assert completion.choices[0].message.content == responses[report["selected"]] == expected
        assert [candidate["reward"] for candidate in report["candidates"]] == pytest.approx(
            reward(["Tea?"] * 2, responses, user_id=[user_id] * 2)
        )
        assert len(report["scores"]) == len(report["checklist"]) > 0
        assert report["profile"] in upstream.bodies[-1]["messages"][0]["content"]
    assert upstream.bodies[0]["seed"] != upstream.bodies[1]["seed"]


def test_a_reward_with_no_criteria_selects_and_the_checklist_is_still_scored(server, upstream, monkeypatch):
    def load_length_reward(run, **options):
        return replace(load_rewards(run, **options), reward=reward_shortness)

    def reward_shortness(completions, **_):
        return [-len(message["content"]) for [message] in completions]

    monkeypatch.setattr("alignment.serving.personalizer.load_rewards", load_length_reward)
    alternate_answers(upstream, LIST_ANSWER, QUESTION_ANSWER)

    report = server.create_completion(
        "likes-lists", extra_body={"personal_align": {"best_of": 2}}
    ).personal_align

    assert report["reward"] == -len(QUESTION_ANSWER)
    index = next(index for index, item in enumerate(report["checklist"]) if "numbered" in item["criterion"])
    scores = {candidate["response"]: candidate["scores"][index] for candidate in report["candidates"]}
    assert scores == {LIST_ANSWER: 1, QUESTION_ANSWER: 0}


def test_refinement_sends_the_missed_criteria_and_streams_the_better_revision(server, upstream):
    alternate_answers(upstream, QUESTION_ANSWER, LIST_ANSWER)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    chunks = list(
        server.create_completion("likes-lists", extra_body={"personal_align": {"refine": 1}}, **options)
    )
    report = chunks[1].personal_align

    assert chunks[0].choices[0].delta.content == LIST_ANSWER
    assert report["selected"] == 1
    assert report["reward"] > report["candidates"][0]["reward"]
    *_, draft, feedback = upstream.bodies[1]["messages"]
    assert draft == {"role": "assistant", "content": QUESTION_ANSWER}
    assert report["candidates"][0]["missed"][0] in feedback["content"]
    assert chunks[2].usage.total_tokens == chunks[2].usage.prompt_tokens + chunks[2].usage.completion_tokens


def test_a_draft_is_kept_if_the_request_for_its_rewrite_is_too_long(server, upstream):
    upstream.respond = lambda body: JSONResponse({}, 400) if len(upstream.bodies) > 1 else None
    extra_body = {"personal_align": {"refine": 1}}
    completion = server.create_completion("likes-lists", answers=[QUESTION_ANSWER], extra_body=extra_body)

    assert completion.choices[0].message.content == QUESTION_ANSWER
    assert len(completion.personal_align["candidates"]) == 1
    assert completion.personal_align["counts"][RunCounter.REWRITES_TOO_LONG.value] == 1


def test_a_comment_on_the_same_prompt_changes_the_selection(server, upstream):
    alternate_answers(upstream, LIST_ANSWER, "Boil the water, and steep the tea.")
    comment = {"prompt": "Tea?", "response": LIST_ANSWER, "feedback": "Stop using numbered lists."}
    server.post_votes({"user_id": "new", **comment})

    completion = server.create_completion("new", extra_body={"personal_align": {"best_of": 2}})

    assert completion.choices[0].message.content != LIST_ANSWER
    assert "Stop using numbered lists." in completion.personal_align["checklist"][0]["evidence"]


def test_failed_judgments_give_an_answer_with_no_reward(server, monkeypatch):
    failure = {"reward": None, "failure": "the judge is down", "cuts": []}
    monkeypatch.setattr("reward.ChecklistReward._judge", lambda self, prompts, *_: [failure] * len(prompts))

    completion = server.create_completion("likes-lists", extra_body={"personal_align": {"best_of": 2}})

    assert completion.choices[0].message.content == "Boil."
    assert completion.personal_align["reward"] is None
    assert completion.personal_align["failure"] == "the judge is down"
