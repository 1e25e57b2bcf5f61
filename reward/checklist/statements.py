"""From what a user states to criteria in the user's own words.

An NLI model scores "I avoid leather" near 0 for almost any response, but it can tell whether a response
involves leather. So for such a judge a statement is split into what it asks for and what it rules out. The
patterns read English; any other sentence becomes a criterion as it stands.
"""

import re
import textwrap
from dataclasses import dataclass

from reward.checklist.checklist import Criterion
from reward.checklist.complaints import reword_complaint
from reward.checklist.style import INVERSE_PREFIX, STYLE_FEATURES, get_feature_name
from reward.explanation import Label

MAX_SENTENCE_LENGTH = 400
# An NLI model gives "I am vegetarian" 0.005 for a lentil curry and 0.00004 for a steak. This makes those 0.45
# and 0.22: the same order, with a margin that training can use.
SENTENCE_EXPONENT = 0.15
MAX_WORDS_BEFORE_CUE = 5  # a later cue is seldom the main verb, as in "Answer warmly, like a friend"

SENTENCE_BOUNDARY = re.compile(r"(?<!\b[A-Za-z]\.[a-z]\.)(?<=\D[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n")
LIST_MARKER = re.compile(r"\A(?:[-*•]|\d{1,2}[.)])\s+")

_NEGATIVE_CUES = (
    r"dislikes?|hates?|loathes?|detests?|despises?|avoid(?:s|ing)?|refuses?|skip|stop|quit|omit|leave out"
    r"|enough with|lose the|drop the|cut the"
    r"|(?:steers? clear of|stays? away from|sh(?:y|ies) away from|struggles? (?:with|to))"
    r"|(?:aversion|averse|allergic|allergy|opposed|intolerant|intolerance|sensitive) (?:to|towards?)"
    r"|(?:afraid|scared|fear|tired|sick|phobia|wary|terrified) of|distaste for|annoyed by|bored by"
    r"|uncomfortable (?:with|in|around)|uninterested in|against|difficult to|hard to"
    r"|(?:don't|doesn't)(?! mind)|never|cannot|can't|won't|not(?! only| mind)|no|without|fewer|less|too"
)
_POSITIVE_CUES = (
    r"prefer(?:ence)?s?|(?<!, )likes?|loves?|enjoys?|wants?|needs?|requires?|favou?rs?"
    r"|appreciates?|values?"
    r"|(?<!that )only|exclusively|always|interested in|passionate about|fan of|insists? on"
    r"|rather|learns? best"
)
# Words between a cue and its object, which say nothing about a response.
_LINKING_WORDS = (
    r"to|for|of|in|with|on|any|an?|the|really|very|ever|like|enjoy|want|care|fan|big|interested|interest"
    r"|desire|stand|longer|use|using|give|giving|include|me|wear|wearing|watch|watching|read|reading|buy"
    r"|buying|eat|eating|have|having|stay|staying|listen|listening|play|playing|attend|attending|be|being"
    r"|more|kind|form|type|avoid|avoiding|only|through|recommend|suggest|mention|many|much"
)
CUE = re.compile(rf"\b(?:(?P<negative>{_NEGATIVE_CUES})|{_POSITIVE_CUES})\b:?\s*", re.IGNORECASE)
ADJECTIVE_CUE = re.compile(
    r"\b(?P<negative>too(?! m(?:any|uch)\b)|(?:don't|do not|never) be(?: so| too)?|be less) "
    r"|\A(?:please |always )*(?:be|keep it|make it)(?: more)? ",
    re.IGNORECASE,
)
NEGATION_AFTER_CUE = re.compile(rf"(?:to )?(?:{_NEGATIVE_CUES})\s+", re.IGNORECASE)
LINKING_WORDS = re.compile(rf"\A(?:(?:{_LINKING_WORDS})\s+)*", re.IGNORECASE)
NEGATED_RELATIVE_CLAUSE = re.compile(
    r" (?:that|which|who) (?:(?P<copula>aren't|are not|isn't|is not)|do not|don't|does not|doesn't|lacks?) "
)
REASON = re.compile(
    r",? \b(?:because|due to|since|as (?=(?:I|they|it|my)\b))\b.*?(?=, (?:so|and|but) |\Z)", re.IGNORECASE
)
CLAUSE_BOUNDARY = re.compile(
    r"\s*;\s*|, (?=(?:I|no|not|never|please|just)\b)"
    r"|(?:,| and|, and| but|, but) (?=(?:more|less|fewer|add|use|give|keep|be|shorter|longer)\b)"
    r"|,? (?:and|but|so|yet) (?=I\b|(?:\w+ly |tends? to |would |will |am |is |can |much )*"
    r"(?:(?:prefer|dislike|hate|avoid|refuse|love|enjoy|want)s?|only|never|always|no|not|don't|do not)\b)",
    re.IGNORECASE,
)
CONTRAST = re.compile(
    r",? (?:over(?! \d)|rather than|instead of|as opposed to|(?<=\w )without) ", re.IGNORECASE
)
NEGATION = re.compile(rf"\b(?:{_NEGATIVE_CUES}|over|rather than|instead of|walls? of text)\b", re.IGNORECASE)
# A judgment that follows its subject, as in "Emojis are annoying".
VERDICT = re.compile(
    r"(?<=\w) (?:(?:are|is|feels?|looks?|seems?|gets?) )?(?P<negation>(?:not|aren't|isn't|don't|doesn't) )?"
    r"(?:(?:so|very|really|too|just) )?"
    r"(?:(?P<dislike>annoying|useless|boring|awful|terrible|bad|distracting|irritating|disgusting|unnecessary"
    r"|confusing|pointless|childish|unprofessional|(?:annoy|bore|bother|irritate|confuse|distract|scare)s? me"
    r"|drives? me \w+|makes? me (?:sick|cringe)|sucks?)"
    r"|great|helpful|useful|good|(?:the )?best|helps?(?: me)?)"
    r"(?: (?:to|for) me)?\W*\Z",
    re.IGNORECASE,
)
TRAILING_REMARK = re.compile(
    r", (?:they|that|it|which)(?:'re|'s| are| is) (?P<predicate>[\w ]+\W*)\Z", re.IGNORECASE
)
# A statement whose subject is neither the user nor the response.
DESCRIPTION = re.compile(
    r"(?!.*\b(?:I|user|should|must|that|which|please)\b)(?:\w+ ){1,3}(?:are|is|makes?) ", re.IGNORECASE
)
ANY_LIST = re.compile(r"(?<!numbered )(?<!bullet )(?<!bulleted )\blists?\b", re.IGNORECASE)

# Words that show a sentence to be about how responses are written, whatever their topic.
RESPONSE_WORDS = re.compile(
    r"\b(?:answers?|responses?|repl(?:y|ies)|explanations?|tone|wording|jargon|formatting|paragraphs?"
    r"|sentences?|bullet(?:s|ed)?|numbered|emojis?|markdown|exclamations?|follow[- ]up questions?"
    r"|step[- ]by[- ]step|concise|verbose|wordy|you|your|apolog\w+|disclaimers?|caveats?|analog(?:y|ies)"
    r"|examples?)\b",
    re.IGNORECASE,
)
# A sentence that describes the user, as opposed to an instruction.
SELF_DESCRIPTION = re.compile(
    r"\b(?:I|[Mm]y|[Ww]e|[Oo]ur|(?:[Tt]he|[Tt]his) user)\b|\A(?:User|He|She|They|Prefers)\b"
)
TOPICAL_INSTRUCTION = re.compile(r"\b(?:recommend|suggest)\w*\b", re.IGNORECASE)


@dataclass(frozen=True)
class Clause:
    """Something that a sentence asks for or, if `is_negative`, rules out. An adjective is its own target."""

    target: str
    is_negative: bool
    is_adjective: bool = False

    def to_statement(self) -> str:
        """Return the target as a statement about a response."""
        return f"The response {'is' if self.is_adjective else 'involves'} {self.target}."


def split_sentences(text: str) -> list[str]:
    """Return the sentences and list items of `text`. One over `MAX_SENTENCE_LENGTH` comes in parts."""
    sentences = []
    for piece in SENTENCE_BOUNDARY.split(text):
        sentence = LIST_MARKER.sub("", piece.strip().strip('"“”')).strip()
        if any(character.isalpha() for character in sentence):
            sentences += textwrap.wrap(sentence, MAX_SENTENCE_LENGTH)
    return sentences


def parse_clauses(sentence: str) -> list[Clause]:
    """Return what a sentence asks for and rules out. It is empty if the sentence has no known cue."""
    normalized = REASON.sub("", _normalize_sentence(sentence).rstrip(".!? "))
    clauses = []
    for text in CLAUSE_BOUNDARY.split(normalized):
        clauses += _parse_clause(text)
    return clauses


def _normalize_sentence(sentence: str) -> str:
    """Reword a complaint, and resolve a trailing remark such as ", they're annoying"."""
    sentence = reword_complaint(sentence.replace("\u2019", "'"))
    remark = TRAILING_REMARK.search(sentence)
    if remark is None:
        return sentence
    subject = sentence[: remark.start()]
    return subject if CUE.search(subject) else f"{subject} are {remark['predicate']}"


def _parse_clause(text: str) -> list[Clause]:
    cue = CUE.search(text)
    verdict = VERDICT.search(text)
    if verdict and (cue is None or cue.start() > verdict.start()) and not ADJECTIVE_CUE.match(text):
        return [Clause(text[: verdict.start()], _is_negative_verdict(verdict))]
    adjective = ADJECTIVE_CUE.search(text)
    if adjective and (cue is None or cue.start() >= adjective.start()):
        return [Clause(text[adjective.end() :], bool(adjective["negative"]), is_adjective=True)]
    if cue is None or len(text[: cue.start()].split()) > MAX_WORDS_BEFORE_CUE:
        return []
    is_negative = bool(cue["negative"])
    target = text[cue.end() :]
    negation = NEGATION_AFTER_CUE.match(target)
    if negation and not is_negative:  # "I prefer not to ..."
        is_negative = True
        target = target[negation.end() :]
    target = LINKING_WORDS.sub("", target)

    relative_clause = NEGATED_RELATIVE_CLAUSE.search(target)
    if relative_clause and is_negative:  # "I avoid hotels that aren't quiet" asks for quiet ones
        is_negative = False
        joint = " that are " if relative_clause["copula"] else " that "
        target = target[: relative_clause.start()] + joint + target[relative_clause.end() :]

    targets = [target] if is_negative else CONTRAST.split(target, maxsplit=1)
    return [Clause(part, is_negative or index > 0) for index, part in enumerate(targets) if part.strip()]


def is_about_form(sentence: str) -> bool:
    """Return whether a sentence is an instruction, or mentions responses: it then bears on every query."""
    if TOPICAL_INSTRUCTION.search(sentence):
        return False
    if find_measures(sentence) and _names_only_measures(sentence):
        return True
    return bool(RESPONSE_WORDS.search(sentence)) or not SELF_DESCRIPTION.search(sentence)


def find_measures(sentence: str) -> list[str]:
    """Return the style measures that a sentence names, each signed so that a higher value is better.

    A clause that says something unknown about a feature ("Tables are a mystery") gives no measure.
    """
    measures = []
    for clause in CLAUSE_BOUNDARY.split(_normalize_sentence(sentence)):
        negation = NEGATION.search(clause)
        negation_start = negation.start() if negation else len(clause)
        if verdict := VERDICT.search(clause):
            negation_start = 0 if _is_negative_verdict(verdict) else len(clause)
        elif not negation and DESCRIPTION.match(clause):
            continue
        for name, feature in STYLE_FEATURES.items():
            for pattern, is_inverse in ((feature.keywords, False), (feature.inverse_keywords, True)):
                if keyword := re.search(rf"\b(?:{pattern})\b", clause, re.IGNORECASE):
                    is_negated = keyword.start() >= negation_start
                    measures.append(name if is_inverse == is_negated else INVERSE_PREFIX + name)
        if ANY_LIST.search(clause, negation_start):
            measures += [INVERSE_PREFIX + "numbered_list", INVERSE_PREFIX + "bullet_list"]
    return list(dict.fromkeys(measures))


def _is_negative_verdict(verdict: re.Match[str]) -> bool:
    return bool(verdict["dislike"]) != bool(verdict["negation"])


def build_statement_criteria(
    sentence: str, evidence: str, *, split_clauses: bool, is_reaction: bool = False
) -> list[Criterion]:
    """Turn one sentence of a user's into criteria.

    Args:
        sentence: The user's words.
        evidence: Where they come from.
        split_clauses: Whether the judge needs what the sentence asks for and rules out as separate criteria.
        is_reaction: Whether the sentence may be a complaint, such as "too formal", which a judge would take
            as a request. It is then always split, and not judged whole.

    Returns:
        A measured criterion for each style feature that the sentence names, then the judged ones.
    """
    clauses = parse_clauses(sentence)
    criteria = []
    if is_about_form(sentence):
        measures = find_measures(sentence)
        for measure in measures:
            wording = sentence if len(measures) == 1 else f"{sentence} ({_describe_measure(measure)})"
            criteria.append(
                Criterion(criterion=wording, label="Essential", evidence=evidence, measure=measure)
            )
    if criteria and _names_only_measures(sentence):
        return criteria

    sentence_label: Label = "Essential"
    for clause in clauses if split_clauses or is_reaction else ():
        wording = clause.to_statement()
        criteria.append(
            Criterion(criterion=wording, label="Essential", evidence=evidence, avoid=clause.is_negative)
        )
        sentence_label = "Optional"  # it still helps where a clause was misread
    if is_reaction and clauses:
        return criteria
    exponent = SENTENCE_EXPONENT if split_clauses and not clauses else 1.0
    return [
        *criteria,
        Criterion(criterion=sentence, label=sentence_label, evidence=evidence, exponent=exponent),
    ]


def _describe_measure(measure: str) -> str:
    trait = STYLE_FEATURES[get_feature_name(measure)].trait
    return f"avoid {trait}" if measure.startswith(INVERSE_PREFIX) else trait


def _names_only_measures(sentence: str) -> bool:
    """Return whether nothing is left for a judge: the sentence has only cues, keywords and filler."""
    patterns = [_NEGATIVE_CUES, _POSITIVE_CUES, _LINKING_WORDS]
    for feature in STYLE_FEATURES.values():
        patterns += [feature.keywords, feature.inverse_keywords]
    patterns.append(
        r"answers?|responses?|repl(?:y|ies)|lists?|points?|steps?|marks?|format\w*|please|keep|make|write|put|add|end"
        r"|I|he|she|they|user|it|them|this|that|things?|your?|my|and|or|as|is|was|are|do|can|could|so|just|more|way|far|over|every"
    )
    request = VERDICT.sub("", _normalize_sentence(sentence))
    remainder = re.sub(rf"\b(?:{'|'.join(patterns)})\b", "", request, flags=re.IGNORECASE)
    return not any(character.isalpha() for character in remainder)
