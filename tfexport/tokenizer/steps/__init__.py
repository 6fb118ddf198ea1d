"""The steps that prepare text for a model. Each takes a `Text` and gives one."""
