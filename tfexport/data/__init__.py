"""This package reads datasets, and runs jobs over them."""
