"""Thinking, kept out of the answer: which parser, where the output starts and how it splits."""
