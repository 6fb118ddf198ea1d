"""This is the version of tfexport."""

VERSION = "0.2.0"
