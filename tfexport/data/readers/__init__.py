"""These modules read the rows of files and datasets, one at a time.

Each format's reader yields *records*, which are values as the file holds them. `rows.py` takes the
chosen columns of each record, which makes it a *row*, and `cells.py` reads a row's cells as text.
"""
