"""Merging overlapping logs, and holding out an update's prompts."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment.config.arguments import HeldOutArguments
from alignment.data.loading import CommandData, deduplicate_queries
from alignment.update.held_out import UpdateSplitter
from alignment.update.merging import FeedbackMerger
from reward.chat import get_prompt_key
from reward.data import Preference, Rating, Statement
from reward.errors import InputError


def create_prompt(topic):
    return [{"role": "user", "content": f"Explain the topic with the number {topic}."}]


def create_vote(user_id, topic, timestamp=None):
    return Preference(user_id, create_prompt(topic), "Chosen.", "Rejected.", timestamp)


def create_profile(text, timestamp):
    return Statement("ann", [], text, "profile", timestamp=timestamp)


def merge(feedback, *logs):
    merger = FeedbackMerger(feedback)
    for log in logs:
        merger.add_feedback(log)
    return merger.collect_feedback()


VOTES = st.lists(
    st.builds(create_vote, st.sampled_from("abc"), st.integers(0, 9), st.sampled_from([None, 1, 2]))
)


@given(VOTES, VOTES)
def test_a_log_that_was_merged_before_adds_nothing(earlier, log):
    merged, _ = merge(earlier, log)

    assert merge(merged, log, earlier) == (merged, [])


def test_an_undated_record_becomes_the_most_recent():
    feedback, _ = merge([create_vote("ann", 1, timestamp=9.0)], [create_vote("ann", 2)])

    assert feedback[-1] == create_vote("ann", 2, timestamp=9.0)


def test_a_later_rating_replaces_an_earlier_one_even_if_an_old_log_repeats_it():
    first = Rating("ann", create_prompt(1), "Response.", 1.0, timestamp=1.0)
    second = replace(first, score=0.0, timestamp=2.0)

    feedback, _ = merge([first], [second], [first])

    assert feedback == [second]


def test_a_profile_that_every_row_repeats_is_not_new():
    _, added = merge([create_profile("Be brief.", 1.0)], [create_profile("Be brief.", 8.0)])

    assert added == []


def test_what_a_correction_superseded_does_not_return_in_a_later_update():
    old_log = [create_vote("ann", 1), create_profile("Be brief.", 1.0)]
    correction = create_profile("Be thorough.", 5.0)
    first_merger = FeedbackMerger(old_log)
    first_merger.add_correction(correction)
    later_vote = create_vote("ann", 3, timestamp=6.0)
    merger = FeedbackMerger(first_merger.collect_feedback()[0], first_merger.corrections.values())

    merger.add_feedback([*old_log, create_profile("Be brief.", 7.0), create_vote("ann", 2, 4.0), later_vote])
    merger.add_correction(correction)

    assert merger.collect_feedback() == ([correction, later_vote], [later_vote])


def split(feedback, trained_topics=(), **options):
    data = CommandData(feedback, {}, deduplicate_queries(feedback))
    trained_keys = {get_prompt_key(create_prompt(topic)) for topic in trained_topics}
    return UpdateSplitter(data, trained_keys, HeldOutArguments(**options)).split_data(trained_keys, [], [])


@given(VOTES, st.sets(st.integers(0, 9)))
def test_a_split_keeps_every_user_and_holds_out_no_trained_prompt(votes, trained_topics):
    feedback = [*votes, *(create_vote("d", topic) for topic in (10, 11, 12))]

    inputs = split(feedback, trained_topics, held_out=0.9)

    held_out_prompts = [query.prompt for query in inputs.held_out]
    assert {record.user_id for record in inputs.feedback} == {record.user_id for record in feedback}
    assert not any(record.prompt in held_out_prompts for record in [*inputs.feedback, *inputs.train])
    assert not any(create_prompt(topic) in held_out_prompts for topic in trained_topics)


def test_a_split_by_time_holds_out_the_latest_prompt_but_keeps_its_comment():
    comment = Statement("ann", create_prompt(2), "No emojis.", "comment", "Response.", timestamp=2.0)
    votes = [create_vote("ann", topic, timestamp=float(topic)) for topic in range(3)]

    inputs = split([*votes, comment], held_out=1, split="time")

    assert [query.prompt for query in inputs.held_out] == [create_prompt(2)]
    assert inputs.feedback == [*votes[:2], comment]


def test_a_split_needs_an_untrained_prompt():
    with pytest.raises(InputError, match="no prompt to compare the policies on"):
        split([create_vote("ann", 1), create_vote("ann", 2)], trained_topics=[1, 2])
