"""Runs a whole corpus through exports, a shard at a time, in this process or on a cluster."""
