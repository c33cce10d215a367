"""Statistics over finished runs: pairing their documents, ranking them, and trade-offs."""
