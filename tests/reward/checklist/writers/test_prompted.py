from reward.chat import parse_chat
from reward.checklist.writers import ChecklistRequest, PromptedWriter, UserContext
from reward.checklist.writers.prompted import remove_quotations
from reward.data import Preference, Rating, Statement, load_preferences
from reward.data.history import PreferenceWindow
from reward.storage.cache import ResultCache


def test_profile_and_checklist_are_generated_once_and_cached(smollm, votes, tmp_path, monkeypatch):
    user_context = UserContext(PreferenceWindow.from_latest(load_preferences(votes[:2]), 64))
    requests = [ChecklistRequest(user_context, "Tea?")]
    writer = PromptedWriter(smollm, max_criteria=2)
    [checklist] = writer.write(requests, ResultCache(tmp_path))
    assert checklist.profile
    assert len(checklist.criteria) <= 2
    assert checklist.criteria or "copied criteria" in checklist.cuts

    monkeypatch.setattr(smollm, "generate", None)
    assert writer.write(requests, ResultCache(tmp_path)) == [checklist]


def test_long_history_drops_its_oldest_votes(tiny_model, record_requests):
    votes = [Preference("u", parse_chat(f"query{index}."), "long " * 200, "short") for index in range(30)]
    user_context = UserContext(PreferenceWindow.from_latest(votes, 64))
    requests = record_requests(tiny_model)
    [profile] = PromptedWriter(tiny_model).profiles([user_context], ResultCache())

    prompt = requests[0].chat[0]["content"]
    assert "history" in profile.cuts
    assert "query29." in prompt
    assert "query0." not in prompt


def test_the_profile_prompt_has_every_kind_of_feedback_and_no_operator_text(tiny_model, record_requests):
    prompt = [{"role": "system", "content": "OPERATOR SECRET"}, {"role": "user", "content": "Tea?"}]
    feedback = [
        Preference("u", prompt, "Green.", "Black."),
        Rating("u", prompt, "Oolong.", 0.0),
        Statement("u", prompt, "trop long", "comment", "Mate."),
    ]
    requests = record_requests(tiny_model)

    PromptedWriter(tiny_model).profiles(
        [UserContext(PreferenceWindow.from_latest(feedback, 64))], ResultCache()
    )

    text = requests[0].chat[0]["content"]
    assert "OPERATOR" not in text
    assert "<chosen>Green.</chosen>" in text
    assert "<disliked>Oolong.</disliked>" in text
    assert "<user_comment>trop long</user_comment>" in text


def test_sampled_checklists_share_one_request_and_each_criterion_is_about_the_response(
    tiny_model, record_requests
):
    requests = record_requests(tiny_model)
    writer = PromptedWriter(tiny_model, max_criteria=1, num_checklists=3)

    [checklist] = writer.write([ChecklistRequest(UserContext(profile="Likes tea."), "Tea?")], ResultCache())

    assert [request.n for request in requests] == [3]
    assert len({criterion.criterion for criterion in checklist.criteria}) == 3
    assert all(criterion.criterion.startswith("The response ") for criterion in checklist.criteria)


def test_no_feedback_gives_an_empty_checklist_without_a_model_call(tiny_model, record_requests):
    requests = record_requests(tiny_model)

    [checklist] = PromptedWriter(tiny_model).write([ChecklistRequest(UserContext(), "Tea?")], ResultCache())

    assert checklist.criteria == ()
    assert requests == []


def test_a_population_profile_loses_the_sentences_that_quote_a_user():
    window = PreferenceWindow.from_latest(
        [Preference("u", parse_chat("Is my rash from the hotel?"), "a", "b")], 64
    )

    profile = remove_quotations("This user prefers lists. They asked about my rash from the hotel.", window)

    assert profile == "This user prefers lists."
