"""Arithmetic on one large hypergraph, which preprocessing and training share."""
