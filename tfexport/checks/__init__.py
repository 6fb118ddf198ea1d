"""References, parity and the op audit."""
