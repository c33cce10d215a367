"""Turns replies into scores: reads final answers, runs programs, asks a judge, and aggregates."""
