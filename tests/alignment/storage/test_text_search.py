import html
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment.storage import text_search
from alignment.storage.text_search import SubstringIndex, UserTextSearch, split_sentences

SENTENCE = 'My friend Zoë said "hi" & left'


@given(
    st.text("ab \n", max_size=40), st.lists(st.tuples(st.integers(0, 20), st.integers(1, 30))), st.text("ab ")
)
def test_index_agrees_with_the_in_operator(text, spans, other_substring):
    substrings = [other_substring, *(text[start : start + length] for start, length in spans)]
    expected_substrings = {substring for substring in substrings if substring in text}
    assert SubstringIndex(substrings).find_all(text) == expected_substrings


def test_short_sentences_are_not_searched_for():
    assert split_sentences(["Hi! I live at 12 Elm Street.\nThanks"]) == {"I live at 12 Elm Street."}


@pytest.mark.parametrize(
    "line",
    [
        '"role": "assistant",',
        '<meta charset="utf-8">',
        "learning_rate: 0.0008",
        "from transformers import pipeline",
    ],
)
def test_code_that_any_run_contains_is_not_searched_for(line):
    assert split_sentences([line]) == set()


@pytest.mark.parametrize("encode", [str, json.dumps, html.escape])
def test_escaped_sentence_is_found_across_a_chunk_boundary(encode, tmp_path, monkeypatch):
    monkeypatch.setattr(text_search, "CHUNK_BYTES", 100)
    path = tmp_path / "file"
    for offset in range(60, 100, 3):
        path.write_bytes(b"\xff" * offset + encode(SENTENCE).encode() + b"\0" * 200)
        assert UserTextSearch("7", [SENTENCE], []).matches_file(path)


def test_short_id_is_found_only_as_a_user_id():
    search = UserTextSearch("7", [], [])
    assert search.matches_text('{"user_id": "7"}')
    assert not search.matches_text('{"user_id": "77", "steps": 7, "answer": "7"}')


def test_a_quotation_is_searched_for_without_its_marks():
    sentences = split_sentences(['Prefers it. "Boil the egg for nine minutes. Cool it in cold water."'])

    assert sentences == {"Boil the egg for nine minutes.", "Cool it in cold water."}
