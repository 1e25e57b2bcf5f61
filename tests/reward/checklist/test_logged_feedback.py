"""How the feedback in a chat log changes a user's ranking."""

import pytest

from reward import ChecklistReward
from reward.checklist.feedback_text import states_preference

BULLETS = "Pack these:\n- a coat\n- warm boots\n- wool gloves"
PROSE = "Pack a coat, warm boots and wool gloves."
QUESTION = {"role": "user", "content": "How do I make tea?"}
ANSWER = {"role": "assistant", "content": "- Boil water.\n- Add the tea.\n- Wait."}
COMPLAINT = "Stop using bullet points"
COMMENT_LOG = {"user_id": "ana", "messages": [QUESTION, {**ANSWER, "feedback": COMPLAINT}]}
FOLLOW_UP_LOG = {"user_id": "ana", "messages": [QUESTION, ANSWER, {"role": "user", "content": COMPLAINT}]}


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def create_reward(nli_judge, cache_directory):
    return lambda history: ChecklistReward(
        nli_judge, history=history, cache=cache_directory, quality_floor=False
    )


def create_votes(user_id, chosen, rejected, **columns):
    return [
        {
            "user_id": user_id,
            "prompt": f"{subject} {chosen[:4]}?",
            "chosen": chosen,
            "rejected": rejected,
            **columns,
        }
        for subject in ("Rice", "Eggs", "Soup")
    ]


def compute_bullet_margin(reward, user_id, prompt="What should I pack for Oslo?"):
    bullet_reward, prose_reward = reward([prompt] * 2, [BULLETS, PROSE], user_id=[user_id] * 2)
    return bullet_reward - prose_reward


@pytest.mark.parametrize("log", [COMMENT_LOG, FOLLOW_UP_LOG], ids=["comment", "follow_up"])
def test_one_complaint_changes_only_its_users_ranking_on_an_unrelated_prompt(create_reward, log):
    prose = "Boil water, add the tea and wait."
    votes = create_votes("ana", ANSWER["content"], prose) + create_votes("bo", ANSWER["content"], prose)
    before = create_reward(votes)
    after = create_reward([*votes, log])

    assert compute_bullet_margin(before, "ana") > 0
    assert compute_bullet_margin(after, "ana") < 0
    for user_id in ("bo", None):
        assert compute_bullet_margin(after, user_id) == compute_bullet_margin(before, user_id) > 0


def test_a_complaint_applies_to_the_next_turn_and_not_to_the_turn_that_it_is_about(create_reward):
    reward = create_reward([FOLLOW_UP_LOG])
    rows = [{"user_id": "ana", "prompt": prompt} for prompt in ([QUESTION], FOLLOW_UP_LOG["messages"])]

    first_checklist, next_checklist = reward.prepare(rows)

    assert "bullet" not in str(first_checklist.criteria) + first_checklist.profile
    assert next_checklist.criteria[0].evidence == f'The user replied: "{COMPLAINT}"'


@pytest.mark.parametrize(("profile_times", "prefers_bullets"), [([1], False), ([9], True), ([1, 9], False)])
def test_the_later_of_a_profile_and_a_comment_applies(create_reward, profile_times, prefers_bullets):
    profiles = [
        {"user_id": "ana", "profile": "Use bullet points.", "timestamp": time} for time in profile_times
    ]

    reward = create_reward([*profiles, {**COMMENT_LOG, "timestamp": 5}])

    assert (compute_bullet_margin(reward, "ana") > 0) is prefers_bullets


@pytest.mark.parametrize("bullet_time", [1, 9])
def test_recent_votes_outweigh_as_many_old_ones(create_reward, bullet_time):
    prose = "Boil water, add the tea and wait."
    bullet_votes = create_votes("ana", ANSWER["content"], prose, timestamp=bullet_time)
    prose_votes = create_votes("ana", prose, ANSWER["content"], timestamp=5)

    reward = create_reward(bullet_votes + prose_votes)

    assert (compute_bullet_margin(reward, "ana") > 0) is (bullet_time > 5)


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("I don't like spoilers.", True),
        ("I hate the emojis.", True),
        ("I'd like a warmer tone.", True),
        ("The wording is too stiff.", True),
        ("I don't like the part about the dog.", False),
        ("I like the ending now.", False),
        ("I'd like a reply from the landlord that explains the deposit in detail.", False),
        ("I do not want to include my address.", False),
    ],
)
def test_a_request_about_one_draft_is_not_a_lasting_preference(sentence, expected):
    assert states_preference(sentence, "follow_up") is expected
