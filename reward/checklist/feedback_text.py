"""Finds the sentences of a user's feedback that state a preference.

A profile is all preference. A comment may be only a verdict ("wrong"), and a chat message is mostly just the
next question, so those must match a pattern. The patterns read English; a prompted writer reads all the text.
"""

import re
from dataclasses import dataclass

from reward.checklist.complaints import reword_complaint
from reward.checklist.statements import VERDICT, find_measures, parse_clauses, split_sentences
from reward.checklist.writers.protocol import UserContext
from reward.data.chronology import get_sort_time
from reward.data.records import Statement, StatementSource

MAX_MESSAGE_SENTENCE_WORDS = 40
MAX_WISH_WORDS = 8  # a longer wish names particular content
MAX_BARE_REQUEST_WORDS = 3  # as in "shorter, please"

EVIDENCE_PREFIXES: dict[StatementSource, str] = {
    "profile": "The profile says",
    "comment": "A comment says",
    "follow_up": "The user replied",
    "conversation": "The user wrote",
}
# "I don't like the ending" is about one draft, and "I don't like spoilers" about every response.
_PARTICULAR_OBJECT = r"(?:it|that|this|these|those|them|how|what|where|your|the|his|her|to (?:include|add))"
LASTING_PREFERENCE = re.compile(
    r"(?:\bI (?:\w+ly |always |much )?(?:prefer|like(?! to\b)|love|hate|dislike|avoid|can't stand"
    r"|(?:don't|do not|never) (?:like|want|eat|use|enjoy))|\bI(?:'d| would) (?:much )?prefer)\b"
    rf"(?! {_PARTICULAR_OBJECT}\b)"
    r"|\bI(?:'m| am) (?:\w+ly )?(?:allergic|vegan|vegetarian|an? \w+|new to)\b"
    r"|\A(?:please,? )?(?:always|never(?! mind)|stop \w+ing|no more)\b|\bfrom now on\b",
    re.IGNORECASE,
)
# A wish is a request for one response, unless it is about the form.
WISH = re.compile(
    r"\A(?:\w+,? )?I(?:'d| would| do not| don't)? (?:like|prefer|want|hate|love)\b(?! (?:it|this|that)\W*\Z)",
    re.IGNORECASE,
)
FORM_WORDS = re.compile(r"\b(?:tone|wording|jargon|formatting|style)\b", re.IGNORECASE)
COMPLAINT = re.compile(
    r"\A(?:(?:that|this|it|your? \w+|the (?:answer|response|reply|language|tone|wording|writing|style|text))"
    r"(?:'s| is| was| are| were) )?(?:way |far |much |a bit |a little |still )?too \w+",
    re.IGNORECASE,
)
REQUEST = re.compile(
    r"\A(?:(?:please|just|now|and|but|ok|okay),? |(?:can|could|would) you (?:please )?)*"
    r"(?:be|keep|make (?:it|this|that|them)|use|don't|do not|no|without|more|less|fewer|avoid|skip)\b",
    re.IGNORECASE,
)
COMMENT_REQUEST = re.compile(
    r"\A(?:please |it |should )*(?:add|include|give|show|cite|explain|write|answer|needs?)\b", re.IGNORECASE
)
# Other people's words in a message: what follows a task such as "Summarize this email:", and quotations.
PASTED_TEXT = re.compile(
    r"\b(?:summari[sz]e|translate|rewrite|rephrase|paraphrase|proofread|correct|fix|edit|improve|review"
    r"|analy[sz]e|reply to|respond to|following|below|wrote|said|says|here(?:'s| is)(?! what I| how I))\b"
    r"(?! (?:it|that)\b)[^:.!?\n]{0,80}[.?]?[ \t]*(?::|\n)(?s:.*)"
    r'|"[^"]{20,2000}"|\u201c[^\u201d]{20,2000}\u201d|```(?s:.*?)(?:```|\Z)|(?m:^>.*)',
    re.IGNORECASE,
)


@dataclass(frozen=True)
class StatedSentence:
    """One sentence in which a user states a preference."""

    text: str
    source: StatementSource

    @property
    def evidence(self) -> str:
        """The evidence that the sentence's criteria show."""
        return f'{EVIDENCE_PREFIXES[self.source]}: "{self.text}"'


def states_preference(sentence: str, source: StatementSource) -> bool:
    """Return whether a sentence says something about what the user wants in later responses."""
    if source == "profile":
        return True
    sentence = sentence.replace("\u2019", "'")
    word_count = len(sentence.split())
    if word_count > MAX_MESSAGE_SENTENCE_WORDS:
        return False
    if LASTING_PREFERENCE.search(sentence):
        return True
    if source == "conversation":
        return False
    if COMPLAINT.match(sentence):
        return True
    names_style = bool(find_measures(sentence))
    if reword_complaint(sentence) != sentence:
        return source == "comment" or names_style
    if WISH.match(sentence):
        is_about_form = names_style or bool(FORM_WORDS.search(sentence))
        return source == "comment" or (is_about_form and word_count <= MAX_WISH_WORDS)
    if names_style and (VERDICT.search(sentence) or sentence.lower().startswith("enough with")):
        return True
    if names_style and word_count <= MAX_BARE_REQUEST_WORDS and not sentence.lower().startswith("how"):
        return True
    if source == "follow_up":
        return names_style and bool(REQUEST.match(sentence))
    is_request = bool(REQUEST.match(sentence) or COMMENT_REQUEST.match(sentence)) and word_count > 1
    return is_request or (names_style and bool(parse_clauses(sentence)))


def has_unread_comment(user: UserContext) -> bool:
    """Return whether some comment gives no criterion, because no pattern matches it."""
    for statement in user.votes.statements:
        sentences = split_sentences(statement.text) if statement.source == "comment" else []
        if sentences and not any(states_preference(sentence, "comment") for sentence in sentences):
            return True
    return False


def list_stated_sentences(user: UserContext) -> list[StatedSentence]:
    """Return the distinct sentences that state a user's preferences: the newest first.

    A profile counts as older than the other statements, unless its timestamp is later.
    """
    # The caller's own profile has no timestamp.
    profile = Statement(None, [], user.profile, "profile")
    remarks = []
    for statement in user.votes.statements:
        if statement.source != "profile":
            remarks.append(statement)
        elif statement.text == user.profile:
            profile = statement
    has_undated_remark = any(remark.timestamp is None for remark in remarks)
    statements = [profile, *remarks] if has_undated_remark else sorted([profile, *remarks], key=get_sort_time)

    sentences: dict[str, StatedSentence] = {}
    for statement in reversed(statements):
        is_message = statement.source in ("conversation", "follow_up")
        text = PASTED_TEXT.sub("\n", statement.text) if is_message else statement.text
        for sentence in split_sentences(text):
            if states_preference(sentence, statement.source):
                sentences.setdefault(sentence, StatedSentence(sentence, statement.source))
    return list(sentences.values())
