"""From prompts to a corpus, and from a corpus to the target's hidden states."""
