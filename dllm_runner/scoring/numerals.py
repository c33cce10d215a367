"""Rewrites a text's numbers as English writes them: German 2.400,5, French 2 400, Bengali digits, Chinese 4万."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import cache, partial

from babel import Locale
from babel.numbers import NumberFormatError, get_group_symbol, parse_decimal

from dllm_runner.scoring.languages import ENGLISH, language_of, words_for

_PLAIN = r"\d{1,30}(?:\.\d{1,30})?"
_SEPARATED = re.compile(
    r"(?<![\d.,])(?!(?<=[(\[])(?<!\\.)\d+,\d+[)\]])"  # Not inside brackets, where (1,2) is a pair.
    r"(?:\d{1,3}(?:(?: |\\,)\d{3}(?!\d)){1,9}|\d++)(?:(?:[.,]|\{,\})\d++)*+"  # LaTeX has \, for a space and {,}.
)
# 千克 is a kilogram, 千米 a kilometre, and 百分 percent.
_HAN_UNIT = "[十万萬亿億兆]|百(?!分)|千(?![克米瓦卡])"
_HAN_DIGIT = "[零\N{IDEOGRAPHIC NUMBER ZERO}一二两三四五六七八九]"
# 一 also means "a", and begins many words. So a number that is written only in characters counts only after a marker.
_HAN_NUMBER = re.compile(
    rf"(?P<lead>(?:\A|\\boxed\{{|{words_for('answer_is')}|{words_for('answer')})[\s:*]{{0,9}})"
    rf"(?P<number>(?!一[共定般起些])(?:{_HAN_DIGIT}|十)(?:{_HAN_DIGIT}|{_HAN_UNIT}){{0,30}}+)(?![分点])"
)


def in_english_notation(text: str, question: str = "") -> str:
    """Rewrites the numbers in `text`, which must be in NFKC.

    The text's language decides what 2.400 and 2,400 mean. If the text shows no language, the question's decides.
    """
    text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text)
    if (language := language_of(text, question)) == ENGLISH:
        return text
    text = _SEPARATED.sub(lambda number: _without_separators(number[0], language), text)
    text = _HAN_NUMBER.sub(lambda match: match["lead"] + _value_of_characters(match["number"]), text)
    if not (units := _units(language)):
        return text
    words = "|".join(map(re.escape, sorted(units, key=len, reverse=True)))
    unit = _HAN_UNIT if "万" in units else f"(?i:{words})(?![a-zà-ÿ\N{CYRILLIC SMALL LETTER A}-я])"
    # As in 3万5千 or "2 Millionen 500 Tausend". Only Chinese and Japanese end on a bare number: 1万2000.
    counted = rf"(?<![\d.])(?:{_PLAIN}(?: ?(?:{unit})){{1,3}} ?(?=\d)){{0,5}}{_PLAIN}(?: ?(?:{unit})){{1,3}}"
    counted += r"(?:零?\d{1,8}(?![\d.]\d))?"
    return re.sub(counted, partial(_value_of_counted, re.compile(f"{_PLAIN}|{unit}"), units), text)


def _without_separators(number: str, language: str) -> str:
    """Rewrites one number. One that the language would not write, such as 3.5 in German, is left as it is."""
    if number.isdecimal() or re.fullmatch(r"[1-9]\d{0,2},000|0\.\d+", number):  # Nobody writes seventy as 70,000.
        return number
    local = re.sub(r" |\\,", get_group_symbol(language), number.replace("{,}", ","))
    try:
        return f"{parse_decimal(local, language, strict=True):f}"
    except (NumberFormatError, ArithmeticError):
        return number


@cache
def _units(language: str) -> dict[str, Decimal]:
    """The language's words for thousands, millions and so on, from the compact number formats of CLDR."""
    units = {}
    for patterns in (own for width in Locale(language).compact_decimal_formats.values() for own in width.values()):
        for size, pattern in patterns.items():
            word = re.fullmatch(r"0\s?([^\s0.']+)('\.')?", unicodedata.normalize("NFKC", pattern.pattern))
            # M and k are also units of measurement, and the German Bio. is far more often "organic".
            is_clear = word and len(word[1]) > 2 and not (word[2] and int(size) > 10**9)
            if word and (is_clear or re.fullmatch(_HAN_UNIT, word[1])):
                units[word[1].casefold()] = Decimal(size)
    return units


def _value_of_counted(token: re.Pattern[str], units: Mapping[str, Decimal], number: re.Match[str]) -> str:
    return _sum_of(
        (Decimal(text), False) if text[0].isdecimal() else (units.get(text.casefold()) or _numeric(text), True)
        for text in token.findall(number[0])
    )


def _value_of_characters(number: str) -> str:
    return _sum_of((_numeric(character), bool(re.match(_HAN_UNIT, character))) for character in number)


def _numeric(character: str) -> Decimal:
    # Unicode's tables lack the colloquial two, and give 兆 its older value in some versions.
    return Decimal({"两": 2, "兆": 10**12}.get(character) or int(unicodedata.numeric(character)))


def _sum_of(tokens: Iterable[tuple[Decimal, bool]]) -> str:
    """The number that (value, is_unit) tokens spell. A unit multiplies the smaller terms before it, as in 3千5百万."""
    terms: list[tuple[Decimal, Decimal]] = []  # Each term's value, and the largest unit in it.
    for value, is_unit in tokens:
        if is_unit:
            count = [terms.pop()[0] for _, unit in reversed(terms[:]) if unit < value]
            terms.append(((sum(count) if count else 1) * value, value))
        elif terms and terms[-1][1] == 1:  # Digit by digit, as in a year.
            terms[-1] = (10 * terms[-1][0] + value, Decimal(1))
        else:
            terms.append((value, Decimal(1)))
    return f"{sum((term for term, _ in terms), Decimal(0)).normalize():f}"
