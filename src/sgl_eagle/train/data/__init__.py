"""Stored hidden states as batches."""
