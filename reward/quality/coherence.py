"""Detects word salad and random characters: unlikely text that is as likely with its words reordered."""

import random
from statistics import fmean

from reward.quality.likelihood import LikelihoodModel, Turn
from reward.quality.segments import is_block, split_segments

MAX_ENGLISH_LOSS = 6.0  # nats per token
MAX_NON_ENGLISH_LOSS = 6.8
MIN_WORD_ORDER_GAIN = 1.0  # nats per token
MIN_WINDOW_WORDS = 6
MAX_WINDOW_WORDS = 20
MIN_WORDS_FOR_END_WINDOW = 50
SHUFFLE_SEED = 1


def list_windows(text: str) -> list[str]:
    """Return the start of a text's prose, and the end if it is long. Code blocks and tables are skipped."""
    prose = "".join(segment for segment in split_segments(text) if not is_block(segment))
    words = prose.split()
    windows = [words[:MAX_WINDOW_WORDS]]
    if len(words) >= MIN_WORDS_FOR_END_WINDOW:
        windows.append(words[-MAX_WINDOW_WORDS:])
    return [" ".join(window) for window in windows if _has_word_order(window)]


def is_coherent(text: str, is_english: bool, model: LikelihoodModel) -> bool:
    """Test the windows of a text.

    Args:
        text: The text.
        is_english: Whether it should be English, the language in which the model's loss is lowest.
        model: The language model.

    Returns:
        False if a window has a high loss, and the order of its words explains little of its likelihood.
    """
    max_loss = MAX_ENGLISH_LOSS if is_english else MAX_NON_ENGLISH_LOSS
    return all(_is_coherent_window(window, max_loss, model) for window in list_windows(text))


def _has_word_order(words: list[str]) -> bool:
    """Return False for a few words, and for an enumeration, whose items have no order."""
    phrase_words = [word for word in words if any(map(str.isalpha, word)) and not word.endswith((",", ";"))]
    return len(phrase_words) >= max(MIN_WINDOW_WORDS, len(words) / 2)


def _is_coherent_window(window: str, max_loss: float, model: LikelihoodModel) -> bool:
    [losses] = model.compute_losses([Turn(window)])
    loss = fmean(losses)
    if loss <= max_loss:
        return True
    words = window.split()
    shuffled_words = random.Random(SHUFFLE_SEED).sample(words, len(words))
    reordered_turns = [Turn(" ".join(order)) for order in (words[::-1], shuffled_words)]
    reordered_loss = fmean(map(fmean, model.compute_losses(reordered_turns)))
    return reordered_loss - loss >= MIN_WORD_ORDER_GAIN
