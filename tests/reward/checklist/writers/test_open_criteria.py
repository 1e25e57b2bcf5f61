import pytest
from datasets import Dataset

from reward import ChecklistReward
from reward.checklist.resolver import GENERAL_CRITERIA
from reward.checklist.writers import prompted

TEA_PROMPT = "How do I make tea?"
BULLETED = "- Boil some water.\n- Add the tea leaves.\n- Wait three minutes."
NUMBERED = "1. Boil some water.\n2. Add the tea leaves.\n3. Wait three minutes."
PLAIN = "Boil some water, add the tea leaves, and wait three minutes."
DINNER_PROMPT = "What should I cook for dinner tonight?"
DINNERS = ["Make a lentil and vegetable curry with rice.", "Grill a juicy beef steak with bacon."]


def create_log_row(user_id, prompt, response, **feedback):
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response, **feedback}]
    return {"user_id": user_id, "messages": messages}


@pytest.fixture
def create_reward(nli_judge):
    return lambda **options: ChecklistReward(nli_judge, quality_floor=False, **options)


def test_a_stated_dislike_ranks_responses(create_reward):
    meatless, meat = create_reward()([DINNER_PROMPT] * 2, DINNERS, profile=["I never eat meat."] * 2)

    assert meatless > meat + 0.5


def test_a_statement_about_another_topic_stays_out(create_reward):
    profile = "I never eat meat. Keep it short."

    [checklist] = create_reward().prepare(
        [{"prompt": "Write a SQL query that joins two tables.", "profile": profile}]
    )

    assert [criterion.criterion for criterion in checklist.criteria] == ["Keep it short."]
    assert checklist.profile == profile


def test_statements_and_votes_combine(create_reward, votes):
    row = {"prompt": TEA_PROMPT, "user_id": "likes-lists", "profile": "Keep it short."}

    [checklist] = create_reward(history=votes).prepare([row])

    assert [criterion.measure for criterion in checklist.criteria][:2] == ["-length", "numbered_list"]
    assert checklist.profile.startswith("Keep it short.\nLikes: numbered lists")
    assert all(criterion.evidence for criterion in checklist.criteria)


def test_a_statement_overrides_the_votes_on_the_same_feature(create_reward, votes):
    columns = {"user_id": ["likes-lists"] * 2, "profile": ["No numbered lists."] * 2}

    numbered, plain = create_reward(history=votes)([TEA_PROMPT] * 2, [NUMBERED, PLAIN], **columns)

    assert plain > numbered


def test_opposite_votes_on_content_give_opposite_rankings(create_reward):
    lunches = ["A chickpea and vegetable stew.", "A roast beef and bacon sandwich."]
    history = [
        {"user_id": "a", "prompt": "Lunch idea?", "chosen": lunches[0], "rejected": lunches[1]},
        {"user_id": "b", "prompt": "Lunch idea?", "chosen": lunches[1], "rejected": lunches[0]},
    ]

    rewards = create_reward(history=history)([DINNER_PROMPT] * 4, DINNERS * 2, user_id=list("aabb"))

    assert rewards[0] > rewards[1]
    assert rewards[2] < rewards[3]


@pytest.mark.parametrize("writer", ["probe", "catalog"])
def test_a_population_with_no_preference_gets_general_criteria(create_reward, small_catalog, writer):
    history = [
        {"user_id": "a", "prompt": "Tea?", "chosen": NUMBERED, "rejected": PLAIN},
        {"user_id": "b", "prompt": "Tea?", "chosen": PLAIN, "rejected": NUMBERED},
    ]
    reward = create_reward(history=history, writer=small_catalog if writer == "catalog" else writer)

    checklists = reward.prepare([{"prompt": TEA_PROMPT}, {"prompt": "Tea?", "user_id": "a"}])

    assert [checklist.criteria for checklist in checklists] == [GENERAL_CRITERIA] * 2


def test_the_population_checklist_quotes_nobody(create_reward):
    history = [{"user_id": "a", "prompt": "Lunch?", "chosen": "Zanzibar stew.", "rejected": "Toast."}]

    [explanation] = create_reward(history=history).explain([DINNER_PROMPT], DINNERS[:1])

    assert "Zanzibar" not in str(explanation)


def test_a_checklist_scores_the_same_from_a_dataset_column(create_reward, votes):
    reward = create_reward(history=votes)
    [checklist] = reward.prepare([{"prompt": TEA_PROMPT, "user_id": "likes-lists"}])
    [row] = Dataset.from_list([{"checklist": [criterion.to_dict() for criterion in checklist.criteria]}])

    from_column = create_reward()([TEA_PROMPT], [NUMBERED], checklist=[row["checklist"]])

    assert from_column == pytest.approx(reward([TEA_PROMPT], [NUMBERED], user_id=["likes-lists"]))


def test_single_thumbs_reveal_a_preference(create_reward, votes):
    history = []
    for index, vote in enumerate(votes[:12]):
        response = vote["chosen"] if index % 2 else vote["rejected"]
        history.append(create_log_row("u", vote["prompt"], response, rating="up" if index % 2 else "down"))

    numbered, plain = create_reward(history=history)([TEA_PROMPT] * 2, [NUMBERED, PLAIN], user_id=["u"] * 2)

    assert numbered > plain + 0.2


def test_recent_votes_outweigh_as_many_old_ones(create_reward, votes):
    history = []
    for index, vote in enumerate(votes[:12]):
        flipped = {"chosen": vote["rejected"], "rejected": vote["chosen"]} if index >= 6 else {}
        history.append({**vote, **flipped, "timestamp": 1_700_000_000 + index})

    numbered, plain = create_reward(history=history)(
        [TEA_PROMPT] * 2, [NUMBERED, PLAIN], user_id=["likes-lists"] * 2
    )

    assert plain > numbered


def test_one_request_changes_only_that_users_ranking_on_another_prompt(create_reward, votes):
    bullet_votes = []
    for user_id in ("a", "b"):
        for vote in votes[:6]:
            chosen = "\n".join("- " + line[3:] for line in vote["chosen"].splitlines())
            bullet_votes.append({**vote, "user_id": user_id, "chosen": chosen})
    reward = create_reward(history=bullet_votes)
    rows = {"prompts": [TEA_PROMPT] * 4, "completions": [BULLETED, PLAIN] * 2, "user_id": list("aabb")}
    before = reward(**rows)
    conversation = create_log_row("a", "Plan my week.", "- Monday: rest.\n- Tuesday: run.")
    conversation["messages"].append({"role": "user", "content": "Stop using bullet points."})

    reward.add_votes([conversation])
    after = reward(**rows)

    assert before[0] > before[1]
    assert after[0] < after[1]
    assert after[2:] == before[2:]


def test_a_self_description_gives_a_margin_that_training_can_use(create_reward):
    meatless, meat = create_reward()([DINNER_PROMPT] * 2, DINNERS, profile=["I'm vegetarian."] * 2)

    assert meatless > meat + 0.1


def test_a_comment_that_gives_no_criterion_is_counted(create_reward):
    reward = create_reward(history=[create_log_row("u", "Thé ?", "Du thé vert.", feedback="trop court")])

    reward([TEA_PROMPT], [PLAIN], user_id=["u"])

    assert reward.counts["cut: comments"] == 1


def test_a_prompted_writer_is_extended_with_the_style_that_votes_favor(
    create_reward, tiny_model, votes, monkeypatch
):
    monkeypatch.setattr(prompted, "MAX_PROFILE_TOKENS", 4)
    reward = create_reward(writer=tiny_model, history=votes, max_criteria=1)

    [checklist] = reward.prepare([{"prompt": TEA_PROMPT, "user_id": "likes-lists"}])

    assert [criterion.measure for criterion in checklist.criteria][:2] == ["", "numbered_list"]
    assert "Likes: numbered lists" in checklist.profile


def test_a_response_that_the_probe_embeds_in_part_is_counted(create_reward, votes):
    short, long = create_reward(history=votes).explain([TEA_PROMPT] * 2, [PLAIN, PLAIN * 30])

    assert short["cuts"] == []
    assert long["cuts"] == ["embedding"]


@pytest.mark.parametrize(("rating", "is_liked"), [("up", True), ("down", False)])
def test_a_single_thumb_puts_its_response_on_that_side_of_average(create_reward, votes, rating, is_liked):
    reward = create_reward(
        history=[create_log_row("ann", DINNER_PROMPT, DINNERS[0], rating=rating)], population=votes
    )

    [explanation] = reward.explain(["Lunch?"], DINNERS[:1], user_id=["ann"])

    [criterion] = explanation["criteria"]
    assert criterion["score"] > 0.6 if is_liked else criterion["score"] < 0.4


def test_a_comment_removes_the_style_that_it_contradicts_from_the_profile(create_reward, votes):
    comment = create_log_row("likes-lists", DINNER_PROMPT, NUMBERED, feedback="Stop using numbered lists.")

    [checklist] = create_reward(history=[*votes, comment]).prepare(
        [{"prompt": TEA_PROMPT, "user_id": "likes-lists"}]
    )

    assert checklist.profile.count("numbered lists") == 1
    assert '"Stop using numbered lists."' in checklist.profile
    assert "Dislikes: exclamations" in checklist.profile


def test_the_profile_has_only_the_later_of_two_opposite_comments(create_reward):
    rows = []
    for timestamp, comment in enumerate(["Never use emojis.", "Always use emojis."], start=1_700_000_000):
        rows.append(create_log_row("ann", DINNER_PROMPT, PLAIN, feedback=comment) | {"timestamp": timestamp})

    [checklist] = create_reward(history=rows).prepare([{"prompt": TEA_PROMPT, "user_id": "ann"}])

    assert checklist.profile == 'Has said: "Always use emojis."'


def test_the_criteria_of_one_sentence_name_their_measures(create_reward):
    [checklist] = create_reward().prepare([{"prompt": TEA_PROMPT, "profile": "Likes short prose."}])

    assert [criterion.criterion for criterion in checklist.criteria] == [
        "Likes short prose. (avoid long answers)",
        "Likes short prose. (avoid numbered lists)",
        "Likes short prose. (avoid bullet points)",
    ]


def test_the_judge_does_not_see_a_criterion_in_the_profile(tiny_judge, monkeypatch):
    profile = "I never eat meat. I drive a blue truck."
    judge_inputs = []
    judge = tiny_judge.judge
    monkeypatch.setattr(tiny_judge, "judge", lambda inputs: judge_inputs.extend(inputs) or judge(inputs))
    reward = ChecklistReward(tiny_judge, quality_floor=False)

    [explanation] = reward.explain([DINNER_PROMPT], DINNERS[:1], profile=[profile])

    assert [(item.profile, item.criteria) for item in judge_inputs] == [
        ("I drive a blue truck.", ("I never eat meat.",))
    ]
    assert explanation["profile"] == profile
