"""These read the rows of files and datasets, one at a time."""
