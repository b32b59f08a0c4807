"""The draft model as training runs it."""
