"""Replies to scores: reading answers, running programs, asking a judge, and aggregating."""
