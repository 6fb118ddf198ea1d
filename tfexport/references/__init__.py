"""What Python gives, for an export to be compared with."""
