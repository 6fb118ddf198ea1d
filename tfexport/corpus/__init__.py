"""Reads the rows of files and datasets, one at a time. Libraries parse; the column is ours."""
