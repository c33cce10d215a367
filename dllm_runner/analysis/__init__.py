"""Numbers from finished runs: opening them, intervals, pairing and trade-offs."""
