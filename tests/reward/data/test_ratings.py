import pytest

from reward.chat import parse_chat
from reward.data import Preference, load_feedback, load_preferences
from reward.errors import InputError


@pytest.mark.parametrize(
    ("column", "high", "low"), [("rating", "10", "9"), ("thumbs", "👍", "Down"), ("label", True, False)]
)
def test_ratings_are_paired_within_one_user_and_prompt(column, high, low):
    ratings = [("a", "x", low), ("b", "y", high), ("a", "y", high), ("a", "z", low), ("a", "w", None)]
    rows = []
    for user_id, response, rating in ratings:
        rows.append({"user_id": user_id, "prompt": "p", "response": response, column: rating})
    preferences = load_preferences(rows)
    assert preferences == [Preference("a", parse_chat("p"), "y", rejected) for rejected in ("x", "z")]
    assert preferences.skipped == {"tie": 1, "not rated": 1, "the only rated response to its prompt": 1}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("prompt,response,score,label\np,r,1,0", "could be the rating"),
        ("prompt,response,rating\np,r,great", "line 2: a rating must be"),
        ("prompt,response,rating\n" + "p,r,1\n" * 101, "at most 100 responses"),
    ],
    ids=["ambiguous column", "invalid rating", "too many responses"],
)
def test_invalid_ratings_error_names_the_file_and_cause(tmp_path, content, cause):
    path = tmp_path / "ratings.csv"
    path.write_text(content)
    with pytest.raises(InputError, match=f"ratings.csv.*{cause}"):
        load_preferences(path)


def test_latest_rating_of_a_response_applies(tmp_path):
    path = tmp_path / "ratings.csv"
    lines = ["q;A;4,5;2024-02-01", "q;B;3;2024-01-01", "q;A;1,5;2024-01-01", "q;C;NA;2024-01-01"]
    path.write_text("\n".join(["prompt;response;rating;timestamp", *lines]))
    preferences = load_preferences(path)
    assert [(preference.chosen, preference.rejected) for preference in preferences] == [("A", "B")]
    assert preferences.skipped == {"not rated": 1, "rating replaced by a later one": 1}


def test_a_numeric_thumbs_up_is_the_highest_score_of_a_file_with_stars():
    reactions = [{"rating": 5}, {"rating": 2}, {"thumbs": 1}]
    rows = [
        {"user_id": "a", "prompt": f"p{index}", "response": "r"} | row for index, row in enumerate(reactions)
    ]

    assert [rating.score for rating in load_feedback(rows)] == [5, 2, 5]
