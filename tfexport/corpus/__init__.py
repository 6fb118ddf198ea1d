"""Reads texts from files and datasets, one at a time."""
