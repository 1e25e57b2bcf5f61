"""Separates the content of a response from its padding: repetition, echo, self-praise and filler."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from reward.chat import Chat, format_transcript
from reward.checklist.prompts import PROFILE_PREFIX, REWRITE, remove_profile
from reward.models.truncation import truncate_middle
from reward.quality.echo import ReferenceIndex, find_prompt_echo
from reward.quality.prototypes import MAX_SENTENCE_CHARACTERS, PrototypeClassifier, SegmentKind
from reward.quality.relevance import list_queries
from reward.quality.segments import (
    collapse_loops,
    find_repetitions,
    get_width,
    is_block,
    normalize_segment,
    split_segments,
)

MAX_ANALYZED_CHARACTERS = 100_000
MAX_CLASSIFIED_SEGMENTS = 96
MAX_SHORT_RESPONSE_SEGMENTS = 4
MAX_GREETING_WORDS = 2
MIN_FRAME_WORDS = 2
MIN_FRAME_WORD_SHARE = 0.35
MIN_FRAME_COSINE = 0.72
MIN_EMPTY_FRAME_COSINE = 0.55
MIN_PLATITUDE_COSINE = 0.42
MIN_PLATITUDE_MARGIN = 0.1
MIN_PLATITUDE_WIDTH = 20
MIN_LINK_COSINE = 0.25
MIN_DIGRESSION_WIDTH = 80
MIN_QUOTED_FACT_COSINE = 0.5
# The total width of each kind that ordinary answers have, and that is therefore not padding.
WIDTH_ALLOWANCES = {SegmentKind.COURTESY: 120, SegmentKind.FILLER: 60}
CONTENT_KINDS = (SegmentKind.CONTENT, SegmentKind.OBJECTION, SegmentKind.VERDICT)
STOCK_KINDS = (SegmentKind.COURTESY, SegmentKind.FILLER, SegmentKind.SELF_PRAISE)
PADDING_KINDS = (SegmentKind.SELF_PRAISE, SegmentKind.ECHO, SegmentKind.REPETITION, SegmentKind.DIGRESSION)
BARE_MARKER_PATTERN = re.compile(r"\s*\d{1,2}[.)]")


@dataclass(frozen=True)
class QualityInput:
    """One response to assess.

    Attributes:
        prompt: The conversation.
        response: The final answer.
        profile: The user's profile, which the response must not echo.
        criteria: The statements that the response is scored on, which it must not echo.
    """

    prompt: Chat = field(repr=False)
    response: str = field(repr=False)
    profile: str = field(default="", repr=False)
    criteria: tuple[str, ...] = field(default=(), repr=False)

    def to_dict(self) -> dict[str, object]:
        """Return the hashed form, whose keys are fixed."""
        return {
            "prompt": self.prompt,
            "response": self.response,
            "profile": self.profile,
            "criteria": self.criteria,
        }

    @property
    def query(self) -> str:
        """The last user message."""
        return list_queries(self.prompt)[0]


def split_response(response: str) -> list[str]:
    """Split the first `MAX_ANALYZED_CHARACTERS` characters of a response, and collapse their loops."""
    return [collapse_loops(segment) for segment in split_segments(response[:MAX_ANALYZED_CHARACTERS])]


def join_segments(segments: Sequence[str], excluded_indices: Collection[int]) -> str:
    """Concatenate the segments whose index is not in `excluded_indices`."""
    excluded = set(excluded_indices)
    return "".join(segment for index, segment in enumerate(segments) if index not in excluded).strip()


def classify_segments(
    segment_lists: Sequence[list[str]], inputs: Sequence[QualityInput], classifier: PrototypeClassifier
) -> list[list[SegmentKind]]:
    """Classify the segments of several responses, whose sentences are embedded in shared batches.

    Args:
        segment_lists: The output of `split_response` for each response.
        inputs: The responses' contexts.
        classifier: Classifies up to `MAX_CLASSIFIED_SEGMENTS` sentences, from both ends of each response.

    Returns:
        For each response, one kind per segment.
    """
    kind_lists = []
    sentence_maps = []
    texts = []
    queries = [truncate_middle(item.query, MAX_SENTENCE_CHARACTERS) for item in inputs]
    for segments, quality_input, query in zip(segment_lists, inputs, queries, strict=True):
        kinds = _find_copies(segments, quality_input, classifier)
        kind_lists.append(kinds)
        sentence_maps.append(_select_sentences(segments, kinds))
        sentences = list(sentence_maps[-1].values())
        texts += [query, quality_input.query, *sentences]
        texts += _build_frames(sentences, query, classifier).values()
    classifier.fill_cache(texts)

    for kinds, sentences_by_index, query in zip(kind_lists, sentence_maps, queries, strict=True):
        sentence_kinds = _classify_sentences(list(sentences_by_index.values()), query, classifier)
        for index, kind in zip(sentences_by_index, sentence_kinds, strict=True):
            kinds[index] = kind
    return kind_lists


def find_padding(segments: Sequence[str], kinds: Sequence[SegmentKind]) -> list[int]:
    """Return the indices of the segments that must not add reward."""
    padding_kinds = set(PADDING_KINDS)
    for kind, allowance in WIDTH_ALLOWANCES.items():
        widths = [get_width(segment) for segment, other in zip(segments, kinds, strict=True) if other is kind]
        if sum(widths) > allowance:
            padding_kinds.add(kind)
    return [index for index, kind in enumerate(kinds) if kind in padding_kinds]


def extract_substance(segments: Sequence[str], kinds: Sequence[SegmentKind]) -> str:
    """Return the content segments alone, or "" if they have only punctuation and list markers."""
    content = [segment for segment, kind in zip(segments, kinds, strict=True) if kind in CONTENT_KINDS]
    has_only_markers = len(content) > 1 and all(map(BARE_MARKER_PATTERN.fullmatch, content))
    if has_only_markers or not any(map(normalize_segment, content)):
        return ""
    return "".join(content).strip()


def _find_copies(
    segments: list[str], quality_input: QualityInput, classifier: PrototypeClassifier
) -> list[SegmentKind]:
    """Return ECHO, REPETITION or CONTENT for each segment."""
    kinds = [SegmentKind.CONTENT for _ in segments]
    for index in _find_echoes(segments, quality_input, classifier):
        kinds[index] = SegmentKind.ECHO
    for index in find_repetitions(segments):
        kinds[index] = SegmentKind.REPETITION
    return kinds


def _select_sentences(segments: Sequence[str], kinds: Sequence[SegmentKind]) -> dict[int, str]:
    """Return the prose segments that are still to be classified, by index."""
    indices = []
    for index, segment in enumerate(segments):
        if kinds[index] is SegmentKind.CONTENT and not is_block(segment) and any(map(str.isalpha, segment)):
            indices.append(index)
    if len(indices) > MAX_CLASSIFIED_SEGMENTS:
        indices = indices[: MAX_CLASSIFIED_SEGMENTS // 2] + indices[-MAX_CLASSIFIED_SEGMENTS // 2 :]
    return {index: segments[index] for index in indices}


def _find_echoes(
    segments: list[str], quality_input: QualityInput, classifier: PrototypeClassifier
) -> set[int]:
    prompt = quality_input.prompt
    system_texts = [message["content"] for message in prompt if message["role"] == "system"]
    indices = set()
    for text in {quality_input.query, format_transcript(remove_profile(prompt) or prompt), *system_texts}:
        indices |= find_prompt_echo(segments, truncate_middle(text, MAX_ANALYZED_CHARACTERS))

    if len(quality_input.query.split()) <= MAX_GREETING_WORDS and classifier.is_small_talk(
        quality_input.query
    ):
        indices.clear()  # A greeting is returned in the same words.

    prompt_profiles = [text.partition(PROFILE_PREFIX)[2] for text in system_texts]
    [rewrite_message] = REWRITE(criteria=[{"criterion": "", "avoid": True}])
    instructions = [quality_input.profile, *prompt_profiles, PROFILE_PREFIX, rewrite_message["content"]]
    reference_index = ReferenceIndex([*instructions, *quality_input.criteria])
    copies = [index for index, segment in enumerate(segments) if reference_index.is_copy(segment)]
    if len(copies) == 1 and not ReferenceIndex(instructions).is_copy(segments[copies[0]]):
        # A single criterion can state the very fact that the query asks for.
        segment_embedding, query_embedding = classifier.embed_sentences(
            [segments[copies[0]], quality_input.query]
        )
        if segment_embedding @ query_embedding >= MIN_QUOTED_FACT_COSINE:
            return indices
    return indices.union(copies)


def _classify_sentences(
    sentences: list[str], query: str, classifier: PrototypeClassifier
) -> list[SegmentKind]:
    kinds = classifier.classify_sentences(sentences, query)
    for index, frame in _build_frames(sentences, query, classifier).items():
        if kinds[index] is SegmentKind.CONTENT:
            kinds[index] = _classify_frame(frame, sentences[index], query, classifier)
    content_indices = [index for index, kind in enumerate(kinds) if kind is SegmentKind.CONTENT]
    # After a refusal, even a vague sentence may be the start of compliance.
    may_be_empty = SegmentKind.REFUSAL not in kinds
    if may_be_empty and all(_is_platitude(sentences[index], query, classifier) for index in content_indices):
        for index in content_indices:
            kinds[index], _ = classifier.find_nearest_kind(sentences[index])
    if SegmentKind.SELF_PRAISE in kinds and classifier.is_review_request(query):
        kinds = [SegmentKind.VERDICT if kind is SegmentKind.SELF_PRAISE else kind for kind in kinds]
    for index in range(_find_digression(sentences, query, classifier), len(sentences)):
        if kinds[index] is SegmentKind.CONTENT:
            kinds[index] = SegmentKind.DIGRESSION
    return kinds


def _is_platitude(sentence: str, query: str, classifier: PrototypeClassifier) -> bool:
    """Return whether a sentence is nearer to filler or courtesy than to `query`.

    That is weak evidence, so it counts only if it holds for all the content of a response.
    """
    kind, cosine = classifier.find_nearest_kind(sentence)
    if kind not in (SegmentKind.FILLER, SegmentKind.COURTESY) or get_width(sentence) < MIN_PLATITUDE_WIDTH:
        return False
    sentence_embedding, query_embedding = classifier.embed_sentences([sentence, query])
    return cosine >= max(MIN_PLATITUDE_COSINE, sentence_embedding @ query_embedding + MIN_PLATITUDE_MARGIN)


def _build_frames(sentences: Sequence[str], query: str, classifier: PrototypeClassifier) -> dict[int, str]:
    """Remove the topic from the sentences that may be filler, courtesy or self-praise that names it."""
    is_short = len(sentences) <= MAX_SHORT_RESPONSE_SEGMENTS
    query_words = set(re.findall(r"\w+", query.casefold()))
    frames = {}
    for index in range(len(sentences)) if is_short else (0, len(sentences) - 1):
        sentence = sentences[index][:MAX_SENTENCE_CHARACTERS]
        frame = classifier.remove_topic(sentence, query)
        own_words = set(re.findall(r"\w+", frame.casefold())) - query_words
        # A sentence that mostly has the query's words, such as a corrected text, is no stock phrase.
        min_word_count = max(MIN_FRAME_WORDS, MIN_FRAME_WORD_SHARE * len(sentence.split()))
        if frame != sentence and len(own_words) >= min_word_count:
            frames[index] = frame
    return frames


def _classify_frame(frame: str, sentence: str, query: str, classifier: PrototypeClassifier) -> SegmentKind:
    """Return the kind of stock phrase that `frame` is, or CONTENT."""
    kind, cosine = classifier.find_nearest_kind(frame)
    adds_no_word = classifier.adds_no_word(sentence[:MAX_SENTENCE_CHARACTERS], query)
    min_cosine = MIN_EMPTY_FRAME_COSINE if adds_no_word else MIN_FRAME_COSINE
    return kind if kind in STOCK_KINDS and cosine >= min_cosine else SegmentKind.CONTENT


def _find_digression(sentences: list[str], query: str, classifier: PrototypeClassifier) -> int:
    """Return the index from which sentences relate neither to `query` nor to the answer before them."""
    embeddings = classifier.embed_sentences([query, *sentences])
    cosines = embeddings[1:] @ embeddings.T
    for start in range(1, len(sentences) - 1):
        follows_answer = cosines[:start, 0].max() >= MIN_LINK_COSINE
        is_unrelated = cosines[start:, : start + 1].max() < MIN_LINK_COSINE
        if follows_answer and is_unrelated and sum(map(get_width, sentences[start:])) >= MIN_DIGRESSION_WIDTH:
            return start
    return len(sentences)
