"""These give the answers of Python, for an export to be compared with."""
