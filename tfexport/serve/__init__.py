"""This package runs exports for other programs to call, and writes what deploys them."""
