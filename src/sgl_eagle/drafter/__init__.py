"""Making drafters (generate, extract, train), and the one that ships with the package."""
