"""This package holds the parts that every graph is made of: ragged rows, tables and queues."""
