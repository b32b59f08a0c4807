"""Talking to a server, and reading the prompt files that are sent to it."""
