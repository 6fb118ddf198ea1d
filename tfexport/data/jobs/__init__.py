"""A job runs `apply` or `distill` over a dataset, and writes the records in shards."""
