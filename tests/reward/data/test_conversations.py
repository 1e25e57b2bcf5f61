"""The turns of a conversation in histories and splits, and the scales of ratings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward.chat import parse_chat
from reward.data import Rating, Statement, load_feedback, split_by_prompt
from reward.data.history import PreferenceHistory
from reward.data.splits import create_folds


def create_log(user_id, *requests):
    """Create a log in which every response is rated and commented on, and has a unique text."""
    messages = []
    for index, request in enumerate(requests):
        response = f"{user_id} {requests[-1]} {index}"
        messages.append({"role": "user", "content": request})
        messages.append(
            {"role": "assistant", "content": response, "rating": "up", "feedback": f"On {response}"}
        )
    return {"user_id": user_id, "messages": messages}


def list_ratings(records):
    return [record for record in records if isinstance(record, Rating)]


@given(st.lists(st.sampled_from(["Why?", "Shorter.", "hi"]), max_size=4), st.booleans())
def test_a_turn_sees_its_earlier_turns_and_neither_its_own_feedback_nor_later_turns(
    follow_ups, is_row_history
):
    feedback = load_feedback([create_log("ana", "Tea?", *follow_ups)])
    history = PreferenceHistory(feedback)
    ratings = list_ratings(feedback)

    for index, rating in enumerate(ratings):
        window = history.get_row_history(feedback if is_row_history else None, "ana", rating.prompt)
        assert list(window.ratings) == ratings[:index]
        assert [item.text for item in window.statements if item.source == "follow_up"] == follow_ups[:index]
        assert {item.response for item in window.statements} == {item.response for item in ratings[:index]}
        assert not history.get_population_history(rating.prompt)


def test_a_tool_call_is_not_an_earlier_turn_of_its_own_answer():
    call = {"role": "assistant", "tool_calls": [{"name": "get_weather"}], "rating": "down"}
    messages = [*parse_chat("Weather?"), call, {"role": "tool", "content": "3 C"}]
    feedback = load_feedback([{"user_id": "ana", "messages": messages}])

    assert not PreferenceHistory(feedback).get_user_history("ana", feedback.logged_queries[-1].prompt)


def test_a_greeting_turn_stays_with_its_conversation():
    subjects = ["Tea?", "Rice?", "Eggs?"]
    logs = [create_log(user_id, "hi", "how are you?", subject) for user_id in "ab" for subject in subjects]
    ratings = list_ratings(load_feedback(logs))

    _, test = split_by_prompt(ratings, 1)

    assert len(test) == 6
    assert len({rating.response.split()[1] for rating in test}) == 1
    assert [fold.test_mask.sum() for fold in create_folds(ratings, 3, "prompt")] == [6, 6, 6]


def test_a_greeting_turn_does_not_see_the_conversations_that_continue_it():
    logs = [create_log("ana", "hi", "Tea?"), create_log("ana", "hi", "Rice?"), create_log("ana", "Eggs?")]
    history = PreferenceHistory(load_feedback(logs), folds=3)

    window = history.get_user_history("ana", parse_chat("hi"))

    assert [rating.response for rating in window.ratings] == ["ana Eggs? 0"]


@pytest.mark.parametrize(
    ("raw_ratings", "expected"),
    [
        ([1, 5, 3], [-1, 1, 0]),
        (["up", "down", 4, 5], [1, -1, 0.5, 1]),
        ([1, 0], [1, -1]),
        ([1, -1, "down"], [1, -1, -1]),
        ([0.25, True], [-0.5, 1]),
    ],
)
def test_polarity_follows_the_scale_of_the_source(raw_ratings, expected):
    rows = [
        {"user_id": index, "prompt": "Tea?", "response": "Yes.", "rating": rating}
        for index, rating in enumerate(raw_ratings)
    ]

    ratings = load_feedback(rows)

    assert [rating.polarity for rating in ratings] == expected
    assert [rating.polarity for rating in load_feedback([rating.to_dict() for rating in ratings])] == expected


def test_a_profile_that_is_set_again_dates_from_that_time():
    rows = [{"user_id": "ana", "profile": text, "timestamp": time} for time, text in enumerate("ABAA")]

    window = PreferenceHistory(load_feedback(rows)).get_user_history("ana")

    assert window.statements == (Statement("ana", [], "A", "profile", timestamp=2.0),)
