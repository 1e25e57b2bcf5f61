"""Style features that code measures exactly, and that small judges misjudge: length, lists and the like."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

MAX_MEASURED_WORDS = 512  # a response with more distinct words than this counts as no longer
LONG_WORD_LENGTH = 9
INVERSE_PREFIX = "-"

# In scripts without spaces, two characters are about one word.
WORD_PATTERN = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{1,2}|\w+")


@dataclass(frozen=True)
class StyleFeature:
    """A property of a response's form, measured from 0 to 1.

    Attributes:
        criterion: The feature as a statement about a response.
        trait: The feature as a noun phrase, for profiles and evidence.
        measure: Computes the feature's value for a response.
        keywords: A regular expression for the words with which users ask for the feature.
        inverse_keywords: The same, for words that ask for its opposite.
    """

    criterion: str
    trait: str
    measure: Callable[[str], float]
    keywords: str = "(?!)"
    inverse_keywords: str = "(?!)"


def split_words(text: str) -> list[str]:
    """Return the words of `text`, in lower case."""
    return WORD_PATTERN.findall(text.casefold())


def measure_length(text: str) -> float:
    """Return the length on a log scale. It counts distinct trigrams, so repetition adds nothing."""
    words = split_words(text)
    trigrams = set(zip(words, ["", *words], ["", "", *words], strict=False))
    return min(1.0, math.log1p(len(trigrams)) / math.log1p(MAX_MEASURED_WORDS))


def measure_long_words(text: str) -> float:
    """Return the share of long words, scaled so that a quarter gives 1."""
    words = split_words(text)
    long_word_count = sum(len(word) >= LONG_WORD_LENGTH for word in words)
    return min(1.0, 4 * long_word_count / max(1, len(words)))


def create_match_counter(pattern: str, saturation: int) -> Callable[[str], float]:
    """Return a measure that reaches 1 at `saturation` matches of `pattern`, so that more gain nothing."""
    compiled = re.compile(pattern, re.MULTILINE)
    return lambda text: min(1.0, len(compiled.findall(text)) / saturation)


# The keys are stored in checklists, as a criterion's `measure`. The order is that of a probe's weights.
STYLE_FEATURES = {
    "length": StyleFeature(
        "The response is long.",
        "long answers",
        measure_length,
        r"long(?:er)?|lengthy|detail(?:s|ed)?|thorough|in[- ]depth|verbose|wordy|elaborate|comprehensive"
        r"|walls? of text",
        r"short(?:er)?|brief(?:ly|er)?|brevity|concise(?:ly)?|terse|succinct|to the point",
    ),
    "numbered_list": StyleFeature(
        "The response lists several numbered points.",
        "numbered lists",
        create_match_counter(r"^[ \t*#]*(?:Step )?\d{1,3}(?:[.):] |、)", 3),
        r"numbered|step[- ]by[- ]step",
        r"prose",
    ),
    "bullet_list": StyleFeature(
        "The response uses bullet points.",
        "bullet points",
        create_match_counter(r"^[ \t]*[-*+•–] ", 3),  # noqa: RUF001
        r"bullet(?:s|ed)?",
        r"prose",
    ),
    "final_question": StyleFeature(
        "The response asks the user a follow-up question.",
        "follow-up questions",
        create_match_counter(r"[?\uff1f\u061f]\W{0,8}\Z", 1),
        r"follow[- ]up questions?|(?:end|ends|ending|finish|close) with a question"
        r"|(?:asking (?:me )?)?questions? at the end",
    ),
    "exclamation": StyleFeature(
        "The response uses exclamation marks.",
        "exclamations",
        create_match_counter(r"[!\uff01](?![=\w\[])", 2),
        r"exclamations?",
    ),
    "emoji": StyleFeature(
        "The response uses emoji.",
        "emoji",
        create_match_counter(r"[\U0001f300-\U0001faff\u2600-\u27bf]", 2),
        r"emojis?|emoticons?",
    ),
    "code_block": StyleFeature(
        "The response contains a code block.",
        "code blocks",
        create_match_counter(r"^[ \t]*```", 1),
        r"code (?:blocks?|examples?|snippets?|samples?)",
    ),
    "table": StyleFeature(
        "The response contains a table.",
        "tables",
        create_match_counter(r"^[ \t]*\|.*\|[ \t]*$", 3),
        r"tables?|tabular",
    ),
    "markdown": StyleFeature(
        "The response uses headings or bold text.",
        "headings and bold text",
        create_match_counter(r"^#{1,6} |\*\*[^*\n]{1,200}\*\*", 2),
        r"markdown|headings?|headers?|bold",
        r"plain text",
    ),
    "paragraphs": StyleFeature(
        "The response has several paragraphs.",
        "several paragraphs",
        create_match_counter(r"\S\n\n", 4),
    ),
    "first_person": StyleFeature(
        "The response speaks in the first person.",
        "a first-person voice",
        create_match_counter(r"\b(?:I|[Mm]y|me)\b", 4),
        r"first[- ]person",
    ),
    "second_person": StyleFeature(
        "The response addresses the user directly.",
        "being addressed directly",
        create_match_counter(r"\b[Yy]our?\b", 4),
    ),
    "long_words": StyleFeature(
        "The response uses long, formal words.",
        "formal vocabulary",
        measure_long_words,
    ),
}


def measure_style(text: str) -> np.ndarray:
    """Return every style feature of `text`, in the order of `STYLE_FEATURES`."""
    return np.array([feature.measure(text) for feature in STYLE_FEATURES.values()])


def get_feature_name(measure: str) -> str:
    """Return the key of `STYLE_FEATURES` that a criterion's `measure` refers to."""
    return measure.removeprefix(INVERSE_PREFIX)


def apply_measure(measure: str, text: str) -> float:
    """Return the value of a feature for `text`, or one minus it if `measure` starts with "-"."""
    value = STYLE_FEATURES[get_feature_name(measure)].measure(text)
    return 1 - value if measure.startswith(INVERSE_PREFIX) else value
