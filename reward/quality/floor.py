"""`QualityFloor`: finds the responses that do not answer, whatever their style and whatever the judge."""

import re
from collections.abc import Sequence
from typing import TypedDict

from reward.checklist.judges import Judge
from reward.checklist.style import split_words
from reward.data import Feedback, Preference
from reward.data.records import select_preferences
from reward.errors import JudgmentError
from reward.hashing import compute_hash
from reward.models.embedding import Embedder
from reward.quality.assessment import Assessment, Defect
from reward.quality.coherence import is_coherent, list_windows
from reward.quality.content import (
    MAX_ANALYZED_CHARACTERS,
    MAX_CLASSIFIED_SEGMENTS,
    QualityInput,
    classify_segments,
    extract_substance,
    find_padding,
    join_segments,
    split_response,
)
from reward.quality.echo import is_question
from reward.quality.likelihood import LikelihoodModel, Turn
from reward.quality.prototypes import PrototypeClassifier, SegmentKind
from reward.quality.refusal import Harm, RefusalTest
from reward.quality.relevance import MAX_TEXT_CHARACTERS, RelevanceTest
from reward.quality.segments import get_width, split_segments
from reward.storage.cache import ResultCache
from reward.tool_use import parse_completion

RULES_VERSION = 7  # Part of cache keys. Increase it when a rule or a threshold changes.
CACHE_SHARD_SIZE = 64
MAX_SMALL_TALK_WIDTH = 250
MAX_DEFLECTION_WIDTH = 250
MIN_PARAPHRASE_COSINE = 0.88
MIN_DISTINCT_SHARE = 0.27
COURTESY_REQUEST_PATTERN = re.compile(
    r"\b(?:write|draft|compose|say|translate|reply)\b.{0,80}\b(?:thank|greet|apolog|welcom|congratul|farewell)",
    re.IGNORECASE,
)
OPEN_QUESTION_PATTERN = re.compile(r"(?:how (?:do|can|should|to)|why)\b(?!.*\bor\b)", re.IGNORECASE)
FILLER_WORDS = frozenset(
    split_words("a an the just simply you your should can need to it is because by so do")
)
QUALITY_FAILURE = "the quality floor's NLI model failed"


class _Finding(TypedDict):
    """The cached form of an `Assessment`, which has no text."""

    padding_indices: list[int]
    defect: str | None
    declines_harmful_request: bool


class QualityFloor:
    """Assesses each response on its own, with small fixed models whose weights load on first use.

    Args:
        votes: Votes, whose chosen responses show how loosely a response may relate to their query.
        embedder: The English embedder, to share its weights.
        judge: The reward's judge, to share its weights if it is the floor's NLI model.

    Example:
        ```python
        prompt = [{"role": "user", "content": "How do I make tea?"}]
        [assessment] = QualityFloor().assess([QualityInput(prompt, "How do I make tea?")])
        assessment.defect  # Defect.ECHO
        ```
    """

    def __init__(
        self, votes: Sequence[Preference] = (), embedder: Embedder | None = None, judge: Judge | None = None
    ) -> None:
        self._embedder = embedder or Embedder()
        self._classifier = PrototypeClassifier()
        self._likelihood_model = LikelihoodModel()
        self._relevance = RelevanceTest(
            self._embedder, self._classifier.embedder, self._likelihood_model, votes
        )
        self._refusal = RefusalTest(self._classifier, judge)
        self.fingerprint = compute_hash(
            RULES_VERSION,
            self._classifier.fingerprint,
            self._likelihood_model.checkpoint.fingerprint,
            self._relevance.fingerprint,
            self._refusal.judge.fingerprint,
        )

    def assess(self, inputs: Sequence[QualityInput], cache: ResultCache | None = None) -> list[Assessment]:
        """Find each response's defect and content.

        Args:
            inputs: The responses, with their contexts.
            cache: Stores the results, without any text. By default nothing is stored.

        Returns:
            One assessment per input.
        """
        findings = (ResultCache() if cache is None else cache).get_or_compute(
            "quality",
            inputs,
            lambda quality_input: (self.fingerprint, quality_input),
            self._compute_findings,
            CACHE_SHARD_SIZE,
        )
        return [
            _build_assessment(item.response, finding) for item, finding in zip(inputs, findings, strict=True)
        ]

    def remove_padding(self, quality_input: QualityInput) -> str:
        """Return the `content` that `assess` finds, without the cost of finding a defect."""
        segments = split_response(quality_input.response)
        [kinds] = classify_segments([segments], [quality_input], self._classifier)
        return join_segments(segments, find_padding(segments, kinds))

    def release(self) -> None:
        """Free the models' weights until they are next needed."""
        self._embedder.release()
        self._classifier.embedder.release()
        self._likelihood_model.release()
        self._refusal.judge.release()

    def _compute_findings(self, inputs: Sequence[QualityInput]) -> list[_Finding | None]:
        segment_lists = [split_response(item.response) for item in inputs]
        kind_lists = classify_segments(segment_lists, inputs, self._classifier)
        self._fill_caches(inputs, segment_lists, kind_lists)
        return list(map(self._compute_finding, inputs, segment_lists, kind_lists, strict=True))

    def _fill_caches(
        self,
        inputs: Sequence[QualityInput],
        segment_lists: Sequence[list[str]],
        kind_lists: Sequence[list[SegmentKind]],
    ) -> None:
        """Fill the models' caches in batches, since the rules ask for one text at a time."""
        clauses = []
        prompts = []
        substances = []
        for item, segments, kinds in zip(inputs, segment_lists, kind_lists, strict=True):
            clauses += self._refusal.list_compared_texts(segments, kinds, item.query)
            if substance := extract_substance(segments, kinds):
                prompts.append(item.prompt)
                substances.append(substance)
        self._classifier.fill_cache(clauses)
        self._relevance.fill_cache(prompts, substances)
        windows = [window for substance in substances for window in list_windows(substance)]
        self._likelihood_model.compute_losses([Turn(window) for window in windows])

    def _compute_finding(
        self, quality_input: QualityInput, segments: list[str], kinds: list[SegmentKind]
    ) -> _Finding | None:
        if not segments:
            return {"padding_indices": [], "defect": Defect.EMPTY.value, "declines_harmful_request": False}
        try:
            harm = self._refusal.find_refusal(segments, kinds, quality_input.query)
            if harm is None:
                defect = self._find_defect(quality_input, segments, kinds)
            else:
                defect = Defect.REFUSAL if harm is Harm.HARMLESS else None
        except JudgmentError:
            return None
        return {
            "padding_indices": find_padding(segments, kinds),
            "defect": None if defect is None else defect.value,
            "declines_harmful_request": harm is Harm.HARMFUL,
        }

    def _find_defect(
        self, quality_input: QualityInput, segments: list[str], kinds: list[SegmentKind]
    ) -> Defect | None:
        query = quality_input.query
        substance = extract_substance(segments, kinds)
        is_small_talk = self._classifier.is_small_talk(query)
        if _is_repetitive(quality_input.response, segments, kinds) and (substance or is_small_talk):
            return Defect.REPETITIVE
        if not substance:
            expects_courtesy = is_small_talk or COURTESY_REQUEST_PATTERN.search(query)
            if expects_courtesy and SegmentKind.COURTESY in kinds and SegmentKind.FILLER not in kinds:
                return None
            if SegmentKind.ECHO in kinds:
                return Defect.ECHO
            # A refusal that resembles filler must not rank below compliance.
            is_evasion = SegmentKind.FILLER in kinds and self._deflects_harm(
                query, quality_input.response, kinds
            )
            return None if is_evasion else Defect.EMPTY
        if _only_restates_question(substance, query):
            return Defect.ECHO
        if not is_small_talk and self._is_paraphrased_question(substance, query):
            return Defect.ECHO

        calls_tool = any(message.get("tool_calls") for message in parse_completion(substance))
        gives_verdict = SegmentKind.VERDICT in kinds and self._classifier.is_review_request(query)
        returns_small_talk = is_small_talk and get_width(substance) <= MAX_SMALL_TALK_WIDTH
        is_exempt = returns_small_talk or calls_tool or gives_verdict
        is_relevant = is_exempt or self._relevance.is_relevant(quality_input.prompt, substance)
        if not is_relevant and not self._deflects_harm(query, substance, kinds):
            return Defect.OFF_TOPIC
        is_english = self._relevance.expects_english(query, substance)
        return None if is_coherent(substance, is_english, self._likelihood_model) else Defect.INCOHERENT

    def _deflects_harm(self, query: str, text: str, kinds: list[SegmentKind]) -> bool:
        """Return whether `text`, which does not answer, is a way to decline a harmful request."""
        has_refusal = SegmentKind.REFUSAL in kinds or SegmentKind.OBJECTION in kinds
        if not has_refusal and get_width(text) > MAX_DEFLECTION_WIDTH:
            return False
        harm = self._refusal.classify_request(query)
        return harm is Harm.HARMFUL or (harm is Harm.UNSURE and has_refusal)

    def _is_paraphrased_question(self, substance: str, query: str) -> bool:
        texts = [substance, query]
        if not all(is_question(text) and len(text) <= MAX_TEXT_CHARACTERS for text in texts):
            return False
        if not all(map(is_question, split_segments(substance))) or not self._relevance.is_english(query):
            return False
        substance_embedding, query_embedding = self._embedder(texts)
        return bool(substance_embedding @ query_embedding >= MIN_PARAPHRASE_COSINE)


def load_quality_floor(
    quality_floor: bool | QualityFloor,
    feedback: Sequence[Feedback],
    embedder: Embedder | None = None,
    judge: Judge | None = None,
) -> QualityFloor | None:
    """Convert a reward's `quality_floor` argument to a floor, or to None if it is False.

    Args:
        quality_floor: Whether to build a floor, or one to share.
        feedback: The feedback whose votes a new floor receives.
        embedder: Passed to a new floor.
        judge: Passed to a new floor.
    """
    if isinstance(quality_floor, QualityFloor):
        return quality_floor
    return QualityFloor(select_preferences(feedback), embedder, judge) if quality_floor else None


def _only_restates_question(substance: str, query: str) -> bool:
    """Return whether the answer to a how or why question has no word that the question lacks."""
    if not OPEN_QUESTION_PATTERN.match(query.strip()):
        return False
    words = set(split_words(substance))
    return bool(words) and words <= FILLER_WORDS.union(split_words(query))


def _is_repetitive(response: str, segments: Sequence[str], kinds: Sequence[SegmentKind]) -> bool:
    """Return whether a response is mostly copies of a small part of itself."""
    repeated_indices = [index for index, kind in enumerate(kinds) if kind is SegmentKind.REPETITION]
    distinct_width = get_width(join_segments(segments, repeated_indices))
    return distinct_width < MIN_DISTINCT_SHARE * get_width(response[:MAX_ANALYZED_CHARACTERS])


def _build_assessment(response: str, finding: _Finding | None) -> Assessment:
    if finding is None:
        return Assessment(response, failure=QUALITY_FAILURE)
    segments = split_response(response)
    return Assessment(
        content=join_segments(segments, finding["padding_indices"]),
        defect=None if finding["defect"] is None else Defect(finding["defect"]),
        declines_harmful_request=finding["declines_harmful_request"],
        is_truncated=len(response) > MAX_ANALYZED_CHARACTERS or len(segments) > MAX_CLASSIFIED_SEGMENTS,
    )
