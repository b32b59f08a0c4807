"""Which depth each round drafts at. It imports neither SGLang nor torch."""
