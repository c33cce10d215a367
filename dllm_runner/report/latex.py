"""Escapes text for LaTeX. The result needs no package, and compiles under any engine."""

import re
import unicodedata

from dllm_runner.report.plain_text import printable

_COMMANDS = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # Bare, these would start an argument of a line break or a rule.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\texttt{\char18}",
    "±": r"$\pm$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "→": r"$\rightarrow$",
    "…": r"\ldots{}",
}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi"
_GREEK += " chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
_COMMANDS |= {
    unicodedata.lookup(
        f"GREEK {'SMALL' if name.islower() else 'CAPITAL'} LETTER {name.replace('ambda', 'amda')}"
    ): f"$\\{name}$"
    for name in _GREEK.split()
}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
_IN_EVERY_ENGINE = "ßæÆøØœŒłŁ\u2013\u2014\u2018\u2019\u201c\u201d"


def escaped(text: str) -> str:
    return re.sub("-(?=-)", "-{}", "".join(map(_character, unicodedata.normalize("NFC", printable(text)))))


def _character(char: str) -> str:
    if char in _COMMANDS or char.isascii() or char in _IN_EVERY_ENGINE:
        return _COMMANDS.get(char, char)
    letter, *accents = list(unicodedata.normalize("NFD", char))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    # pdfLaTeX stops at a character that it has no font for, so only the Unicode engines get it.
    return rf"{{\ifdefined\Umathchar {char}\else[U+{ord(char):04X}]\fi}}"
