"""Byte-level BPE spells each byte as one printable character, so a space is `Ġ`."""


def _alphabet() -> str:
    # This is GPT-2's `bytes_to_unicode`. The other bytes get the code points from 0x100 on.
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = iter(range(0x100, 0x200))
    return "".join(chr(byte if byte in printable else next(spare)) for byte in range(256))


ALPHABET = _alphabet()
_BYTE_OF = {character: byte for byte, character in enumerate(ALPHABET)}


def spell(data: bytes) -> str:
    """Returns `data` as a byte-level vocabulary writes it, with one character for each byte."""
    return data.decode("latin-1").translate(ALPHABET)


def unspell(piece: str) -> bytes | None:
    """Returns the bytes that a piece stands for, or None if it is not in the alphabet."""
    try:
        return bytes(map(_BYTE_OF.__getitem__, piece))
    except KeyError:
        return None
