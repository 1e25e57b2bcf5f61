import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward.data import Preference, Rating, Statement, load_feedback, load_queries, load_responses
from reward.data.chat_logs import MAX_LOG_MESSAGES
from reward.errors import InputError


def create_message(role, content, **reactions):
    return {"role": role, "content": content, **reactions}


QUESTION = create_message("user", "Tea?")
ANSWER = create_message("assistant", "Boil water.")
FOLLOW_UP = create_message("user", "Shorter, please.")
OPENING = Statement("a", [QUESTION], "Tea?", "conversation")


def load_log(messages, **columns):
    return load_feedback([{"user_id": "a", "messages": messages, **columns}])


def test_each_reaction_applies_to_its_own_turn():
    first_answer = {**ANSWER, "rating": "down", "feedback": "too long"}
    messages = [QUESTION, first_answer, FOLLOW_UP, create_message("assistant", "Boil.")]
    second_prompt = [QUESTION, ANSWER, FOLLOW_UP]

    feedback = load_log(messages, rating="up", edit="Steep.", custom_instructions="Be brief.")

    assert feedback == [
        Statement("a", [], "Be brief.", "profile"),
        OPENING,
        Statement("a", [QUESTION], "too long", "comment", "Boil water."),
        Statement("a", [QUESTION], "Shorter, please.", "follow_up", "Boil water."),
        Preference("a", second_prompt, "Steep.", "Boil."),
        Rating("a", [QUESTION], "Boil water.", 0.0),
        Rating("a", second_prompt, "Boil.", 1.0),
    ]
    assert [query.prompt for query in feedback.logged_queries] == [[QUESTION], second_prompt]


@pytest.mark.parametrize(
    "responses",
    [
        [create_message("assistant", "Old.", regenerated=True), ANSWER],
        [create_message("assistant", "Old."), {**ANSWER, "regenerated": True}],
        [{**ANSWER, "regenerated_from": "Old."}],
        [create_message("assistant", "Old.", rating="down"), {**ANSWER, "rating": "up"}],
    ],
)
def test_kept_response_is_preferred_to_the_regenerated_one(responses):
    feedback = load_log([QUESTION, *responses, FOLLOW_UP])
    pairs = [record for record in feedback if isinstance(record, Preference)]
    assert pairs == [Preference("a", [QUESTION], "Boil water.", "Old.")]
    assert feedback.logged_queries[-1].prompt == [QUESTION, ANSWER, FOLLOW_UP]


def test_unmarked_consecutive_assistant_messages_are_one_response():
    feedback = load_log([QUESTION, ANSWER, create_message("assistant", "Add tea.")], rating=4)
    assert feedback == [OPENING, Rating("a", [QUESTION], "Boil water.\n\nAdd tea.", 4.0)]


def test_message_after_a_greeting_is_not_a_follow_up():
    feedback = load_log([create_message("user", "hi"), create_message("assistant", "Hello!"), QUESTION])
    assert [record.source for record in feedback] == ["conversation", "conversation"]


@pytest.mark.parametrize("value", ["thumbs_down", {"rating": "down"}, False])
def test_thumb_in_the_feedback_column_is_a_rating(value):
    assert load_log([QUESTION, ANSWER], feedback=value) == [
        OPENING,
        Rating("a", [QUESTION], "Boil water.", 0),
    ]


def test_feedback_that_cannot_be_used_is_counted():
    feedback = load_log(
        [{**QUESTION, "rating": "up"}, {**ANSWER, "edit": "Boil water.", "regenerated": True}]
    )
    assert feedback.skipped == {
        "feedback with no assistant message": 1,
        "edit or regeneration with the same text": 1,
        "regeneration with only one response": 1,
    }


def test_log_that_repeats_earlier_turns_counts_each_once():
    messages = [QUESTION, {**ANSWER, "rating": "up"}]
    rows = [{"user_id": "a", "messages": messages}, {"user_id": "a", "messages": [*messages, FOLLOW_UP]}]
    assert [type(record) for record in load_feedback(rows)] == [Statement, Statement, Rating]


def test_overlong_log_is_rejected():
    with pytest.raises(InputError, match="at most 2,000 messages"):
        load_log([QUESTION] * (MAX_LOG_MESSAGES + 1))


def test_profile_on_many_rows_is_one_statement_that_dates_from_the_first():
    pair = {"user_id": "a", "prompt": "Tea?", "chosen": "x", "rejected": "y", "profile": "Be brief."}
    feedback = load_feedback([{**pair, "timestamp": 2}, {**pair, "timestamp": 1}])
    statements = [record for record in feedback if isinstance(record, Statement)]
    assert statements == [Statement("a", [], "Be brief.", "profile", timestamp=1.0)]


TEXTS = st.text(min_size=1, max_size=8).filter(str.strip)
USER_IDS = st.sampled_from(["a", "007", None])
PROMPTS = TEXTS.map(lambda text: [create_message("user", text)])
TIMESTAMPS = st.none() | st.floats(1e9, 2e9)
RECORDS = st.one_of(
    st.builds(Preference, USER_IDS, PROMPTS, TEXTS, TEXTS, TIMESTAMPS),
    st.builds(Rating, USER_IDS, PROMPTS, TEXTS, st.floats(-1e6, 1e6), TIMESTAMPS),
    st.builds(Statement, USER_IDS, st.just([]), TEXTS, st.just("profile"), st.just(""), TIMESTAMPS),
    st.builds(Statement, USER_IDS, PROMPTS, TEXTS, st.just("follow_up"), TEXTS, TIMESTAMPS),
)


@given(
    st.lists(RECORDS, min_size=1, max_size=5, unique_by=lambda record: getattr(record, "text", id(record)))
)
def test_records_round_trip_in_memory_and_through_jsonl(tmp_path_factory, records):
    path = tmp_path_factory.getbasetemp() / "feedback.jsonl"
    path.write_text("\n".join(json.dumps(record.to_dict()) for record in records))
    assert load_feedback(records) == records
    assert load_feedback(path) == records


def test_bad_rows_are_skipped_whole_and_counted_by_cause(tmp_path):
    row = {"user_id": "a", "messages": [QUESTION, ANSWER]}
    bad_row = {**row, "profile": "Be brief.", "rating": "SECRET"}
    path = tmp_path / "log.jsonl"
    path.write_text("\n".join(["{", '{"a": ', json.dumps(bad_row), json.dumps(row)]))

    feedback = load_feedback(path, skip_bad_rows=True)

    assert feedback == [OPENING]
    assert feedback.skipped == {
        "bad row: not valid JSON": 2,
        "bad row: a rating must be a finite number such as 4.5, true or false, or up or down": 1,
    }


def test_prompt_and_response_rows_keep_their_other_columns(write_jsonl_file):
    path = write_jsonl_file(
        [{"user_id": "a", "messages": [QUESTION, ANSWER], "profile": "Brief.", "limit": 3}]
    )
    [query] = load_queries(path)
    [response] = load_responses(path)
    assert query.prompt == [QUESTION]
    assert query.columns == {"profile": "Brief.", "limit": 3}
    assert response.response == "Boil water."


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "user", "up", "[", "x"]),
    lambda values: (
        st.lists(values, max_size=2)
        | st.dictionaries(
            st.sampled_from(["role", "content", "text", "type", "rating", "name", "messages"]), values
        )
    ),
    max_leaves=5,
)
FIELD_NAMES = (
    "user_id prompt chosen rejected response rating feedback edit profile timestamp tools system input "
    "history messages role content tool_calls regenerated regenerated_from feedback_kind "
    "rejected_response user"
)


@given(st.dictionaries(st.sampled_from(FIELD_NAMES.split()), JSON_VALUES, max_size=2))
def test_any_field_value_loads_or_raises_an_input_error(values):
    for row in (
        {"messages": [QUESTION, {**ANSWER, **values}]},
        {"messages": [QUESTION, ANSWER], **values},
        {"prompt": "Tea?", "chosen": "x", "rejected": "y", **values},
        {"prompt": "Tea?", "response": "x", "rating": 1, **values},
    ):
        feedback = load_feedback([row, OPENING], skip_bad_rows=True)
        json.dumps([record.to_dict() for record in feedback], allow_nan=False)
