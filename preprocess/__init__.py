"""Reads sources, featurises them, and writes and reads Arrow shards."""
