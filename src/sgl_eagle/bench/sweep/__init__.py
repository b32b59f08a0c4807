"""Run arms against each other across concurrency, and store every measurement."""
