"""Writes pieces of RE2 syntax."""

from tfexport.tokenizer.description import Ranges


def escaped(text: str) -> str:
    """Returns an expression that matches exactly `text`."""
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)


def any_of(ranges: Ranges) -> str:
    """Returns an expression for one character in `ranges`. Without ranges, it never matches."""
    members = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges)
    return f"[{members}]" if members else r"[^\x00-\x{10ffff}]"
