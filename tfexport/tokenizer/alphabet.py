"""Byte-level BPE spells each byte as one printable character, so a space is `Ġ`."""


def _alphabet() -> str:
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = iter(range(0x100, 0x200))
    return "".join(chr(byte if byte in printable else next(spare)) for byte in range(256))


ALPHABET = _alphabet()
_BYTE_OF = {character: byte for byte, character in enumerate(ALPHABET)}


def spell(data: bytes) -> str:
    return data.decode("latin-1").translate(ALPHABET)


def unspell(piece: str) -> bytes | None:
    """The bytes that a vocabulary entry stands for, or None if it is not in the alphabet."""
    try:
        return bytes(map(_BYTE_OF.__getitem__, piece))
    except KeyError:
        return None
