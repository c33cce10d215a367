"""Builds patterns from the words in languages.yaml, and detects which of its languages a text is in."""

import re
import unicodedata
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import yaml

ENGLISH = "en"

_LANGUAGES: dict[str, dict[str, Any]] = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
_COMMON_IN_ENGLISH = "the is are of to and in it he she they has have how many much what answer so there".split()  # noqa: SIM905
_ENOUGH_WORDS = 3
_LATEX = re.compile(r"\\[a-zA-Z]+")
_WORD = re.compile(r"[^\W\d_]+")


def words_for(meaning: str, *codes: str) -> str:
    """A pattern for the words with this meaning, in the languages with these codes, or in all languages.

    It also matches each word's NFKC form, since the maths reader normalises its text.
    """
    words = {word for code in codes or _LANGUAGES for word in _LANGUAGES[code][meaning]}
    forms = words | {unicodedata.normalize("NFKC", word) for word in words}
    return "(?i:{})".format("|".join(map(_whole_word, sorted(forms, key=lambda form: (-len(form), form)))))


def _whole_word(word: str) -> str:
    """Only Latin and Cyrillic words need a boundary. Chinese, Japanese and Thai put no space between words."""
    letter = "[a-zà-ÿ\N{CYRILLIC SMALL LETTER A}-я]"
    return re.escape(word) + (f"(?!{letter})" if re.match(letter, word[-1]) else "")


def language_of(text: str, question: str = "") -> str:
    """The code of the text's language. If the text has too few words to tell, the question's words count too."""
    evidence = _evidence(text)
    if max(evidence.values()) < _ENOUGH_WORDS:
        evidence.update(_evidence(question))
    return max(evidence, key=evidence.__getitem__)  # A tie goes to English, which comes first.


def _evidence(text: str) -> Counter[str]:
    """For each language, how many of the text's words belong to it. A language's word for "answer" is decisive."""
    text = _LATEX.sub(" ", text).casefold()
    words = Counter(_WORD.findall(text))
    scripts = Counter(unicodedata.name(word[-1], "").partition(" ")[0] for word in words.elements())
    evidence = Counter({ENGLISH: sum(words[word] for word in _COMMON_IN_ENGLISH)})
    for code, language in _LANGUAGES.items():
        own_words = sum(words[word] for word in language.get("common", ())) + scripts[language.get("script", "none")]
        evidence[code] = own_words + _ENOUGH_WORDS * bool(_announcement(code).search(text))
    return evidence


@cache
def _announcement(code: str) -> re.Pattern[str]:
    return re.compile(f"{words_for('answer_is', code)}|{words_for('answer', code)}")
