"""Rewords complaints whose negation asks for something, such as "not enough detail", as direct requests."""

import re

_SUBJECT = r"(?:(?:that|this|it|there|(?:the|your) \w+)(?:'s| is| was| are| were)? )?(?:still |just )?"
_NOT = r"(?:not|isn't|wasn't|aren't|weren't)(?: nearly| quite)?"
_REWRITES = tuple(
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (rf"(?:\A|(?<=[,;] )){_SUBJECT}{_NOT} enough ", "I want "),
        (rf"(?:\A|(?<=[,;] )){_SUBJECT}{_NOT} (\w+(?:[ -]\w+)?) enough\b", r"be \1"),
        (rf"\A{_SUBJECT}(?:lacks|lacked|lacking|missing|too few|too little) ", "I want "),
        (r"\Awhy (?:(?:is|are|was|were) there )?no ", "I want "),
        (r"\Awhy (?:not|(?:don't|didn't|won't|can't) you) (?:use|give|add|include) ", "I want "),
        (
            r"\AI (?:hate|dislike|don't like)(?: it)? when "
            r"(?:you (?:don't|do not|never)|there(?:'s| is| are) no) ",
            "I want ",
        ),
        (r"\A(?:please )?use (\w+(?: \w+)?),? not ", r"I prefer \1 over "),
    )
)


def reword_complaint(sentence: str) -> str:
    """Return `sentence` with its complaint as a request, or unchanged if it has none."""
    for pattern, replacement in _REWRITES:
        sentence = pattern.sub(replacement, sentence)
    return sentence
