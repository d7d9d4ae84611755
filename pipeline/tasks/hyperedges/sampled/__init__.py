"""Hyperedge prediction from capped samples of a hypergraph that stays in its shards."""
