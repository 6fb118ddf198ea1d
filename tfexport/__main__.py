"""Runs the command line, for `python -m tfexport`."""

from tfexport.cli.app import main

main()
