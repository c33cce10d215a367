"""Sampling and likelihood, on token ids.

A stepper is a generator that serves one request. It yields queries, each a sequence to run through the model, and is
sent a reading for each: a token, a probability and a score for every output row that the query named.
"""
