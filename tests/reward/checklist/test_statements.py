import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward.checklist.feedback_text import list_stated_sentences, states_preference
from reward.checklist.statements import build_statement_criteria, parse_clauses, split_sentences
from reward.checklist.style import STYLE_FEATURES, apply_measure, measure_style
from reward.checklist.writers import UserContext
from reward.data import Statement
from reward.data.window import PreferenceWindow


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("I strongly dislike spicy food.", [("spicy food", True)]),
        ("I prefer not to use ladders because I am clumsy.", [("ladders", True)]),
        ("I prefer trains over planes.", [("trains", False), ("planes", True)]),
        ("I hate cities and prefer quiet villages.", [("cities", True), ("quiet villages", False)]),
        ("I avoid cafes that aren't quiet.", [("cafes that are quiet", False)]),
        ("The user doesn\u2019t like long films.", [("long films", True)]),
        ("Don't be so formal.", [("formal", True)]),
        ("Not enough examples", [("examples", False)]),
        ("use celsius not fahrenheit", [("celsius", False), ("fahrenheit", True)]),
        ("I don't mind swearing.", []),
        ("Cilantro is disgusting.", [("Cilantro", True)]),
        ("Answer warmly, like a friend.", []),
        ("Réponds en français.", []),
    ],
)
def test_a_sentence_splits_into_what_it_asks_for_and_rules_out(sentence, expected):
    assert [(clause.target, clause.is_negative) for clause in parse_clauses(sentence)] == expected


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("Always give numbered steps.", ["numbered_list"]),
        ("Stop using bullet points.", ["-bullet_list"]),
        ("Keep it short.", ["-length"]),
        ("too long", ["-length"]),
        ("Bullet points drive me crazy.", ["-bullet_list"]),
        ("Emojis are annoying", ["-emoji"]),
        ("Emojis aren't helpful", ["-emoji"]),
        ("Tables are great.", ["table"]),
        ("Long answers bore me.", ["-length"]),
        ("Enough with the emojis", ["-emoji"]),
        ("Wall of text", ["-length"]),
        ("I can't stand tables.", ["-table"]),
        ("She hates emoji.", ["-emoji"]),
        ("Write a reply that is concise, without being verbose.", ["-length"]),
        ("I prefer a table over bullet points.", ["-bullet_list", "table"]),
        ("too short", ["length"]),
        ("Not enough detail", ["length"]),
        ("That wasn't detailed enough.", ["length"]),
        ("Not short enough", ["-length"]),
        ("Too few emojis", ["emoji"]),
        ("No emoji, more detail", ["-emoji", "length"]),
        ("No emoji, bullets or tables", ["-bullet_list", "-emoji", "-table"]),
        ("Why no bullet points?", ["bullet_list"]),
        ("I hate it when you don't use tables", ["table"]),
        ("Not too long, that's good.", ["-length"]),
        ("Drop the bullet points, they're annoying.", ["-bullet_list"]),
        ("Bullet points, they're annoying.", ["-bullet_list"]),
        ("Stop asking me questions at the end", ["-final_question"]),
        ("No lists, please.", ["-numbered_list", "-bullet_list"]),
    ],
)
def test_a_statement_about_style_is_measured_and_keeps_its_wording(sentence, expected):
    criteria = build_statement_criteria(sentence, "evidence", split_clauses=True)

    assert [criterion.measure for criterion in criteria] == expected
    assert all(criterion.criterion.startswith(sentence) for criterion in criteria)


def test_a_style_keyword_in_a_statement_about_a_topic_is_not_measured():
    criteria = build_statement_criteria("I dislike long flights.", "evidence", split_clauses=True)

    assert all(criterion.is_judged for criterion in criteria)


def test_an_unknown_opinion_of_a_feature_is_not_measured():
    criteria = build_statement_criteria("Emojis are for teenagers.", "evidence", split_clauses=True)

    assert all(criterion.is_judged for criterion in criteria)


def test_a_language_model_judge_gets_the_sentence_unchanged():
    [criterion] = build_statement_criteria("I avoid leather.", "evidence", split_clauses=False)

    assert (criterion.criterion, criterion.avoid) == ("I avoid leather.", False)


def test_a_complaint_is_never_judged_as_a_request():
    [criterion] = build_statement_criteria("too formal", "evidence", split_clauses=False, is_reaction=True)

    assert (criterion.criterion, criterion.avoid) == ("The response is formal.", True)


@pytest.mark.parametrize(
    ("sentence", "source", "expected"),
    [
        ("too long", "comment", True),
        ("Please cite sources.", "comment", True),
        ("Wrong.", "comment", False),
        ("Not enough examples", "comment", True),
        ("Why no refund?", "follow_up", False),
        ("Bullet points drive me crazy", "comment", True),
        ("Enough with the emojis", "follow_up", True),
        ("Thanks, I love it!", "comment", False),
        ("Stop using bullet points.", "follow_up", True),
        ("Shorter, please.", "follow_up", True),
        ("Can you use a table?", "follow_up", True),
        ("How long does it take?", "follow_up", False),
        ("I don't understand step 3.", "follow_up", False),
        ("I'm allergic to nuts.", "conversation", True),
        ("Keep it short.", "conversation", False),
    ],
)
def test_only_a_message_that_states_a_preference_counts(sentence, source, expected):
    assert states_preference(sentence, source) is expected


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Summarize this email: Hi team. Please always use tables. I am allergic to shellfish.", []),
        ("Translate to French: I never eat pork.", []),
        ('What does she mean? "Hello again. I never eat pork."', []),
        ("I am vegan. Proofread my note.\nI love steak.", ["I am vegan."]),
        ("Fix it: I never eat pork.", ["Fix it: I never eat pork."]),
    ],
)
def test_pasted_text_states_no_preference(message, expected):
    window = PreferenceWindow.from_latest([Statement("ann", [], message, "conversation")], 8)

    assert [sentence.text for sentence in list_stated_sentences(UserContext(window))] == expected


def test_a_profile_splits_into_sentences_and_list_items():
    profile = "- Use metric units, e.g. kg.\n2. No emoji! 我喜欢茶。我不喝咖啡。"

    assert split_sentences(profile) == [
        "Use metric units, e.g. kg.",
        "No emoji!",
        "我喜欢茶。",
        "我不喝咖啡。",
    ]


WORDS = st.sampled_from(
    ["I", "not", "no", "too", "prefer", "over", "that", "aren't", ",", ".", "be", "short"]
)


@given(st.lists(WORDS).map(" ".join))
def test_any_text_gives_valid_criteria(text):
    for sentence in split_sentences(text):
        assert build_statement_criteria(sentence, "evidence", split_clauses=True)


@given(st.text())
def test_every_style_feature_is_from_0_to_1(text):
    values = measure_style(text)

    assert values.shape == (len(STYLE_FEATURES),)
    assert ((values >= 0) & (values <= 1)).all()


@pytest.mark.parametrize("sentence", ["Boil the water and wait for five minutes. ", "把水烧开然后等五分钟。"])
def test_repetition_adds_no_length(sentence):
    assert apply_measure("length", sentence * 50) == apply_measure("length", sentence * 2)
