"""Replicas as the actors of a Ray cluster. Only `placement` can be imported without Ray."""
