"""Drafter checkpoints: their layouts, their check, and the built-in weights."""
