"""Checking and making drafters, and the one that ships with the package."""
