"""From hidden states to a drafter, and its evaluation."""
