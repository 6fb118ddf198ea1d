"""These run `apply` and `distill` over a dataset, and write the records in shards."""
