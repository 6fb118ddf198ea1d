"""This is the command line. Each command's module parses, calls the library and prints.

Commands import heavy libraries inside their functions, so that `--help` is quick.
"""
