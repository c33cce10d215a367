"""Text that stays text in a terminal."""

import unicodedata


def printable(text: str) -> str:
    """Control characters spelled out, so that a model's text cannot move the cursor or start a new line."""
    if text.isprintable():
        return text
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in hidden else char for char in text)
