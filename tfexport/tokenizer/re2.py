"""Pieces of RE2 syntax."""

from tfexport.tokenizer.description import Ranges


def escaped(text: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)


def any_of(ranges: Ranges) -> str:
    """One character of a class."""
    members = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges)
    return f"[{members}]" if members else r"[^\x00-\x{10ffff}]"
