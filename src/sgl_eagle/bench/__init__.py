"""The sweep: arms against each other across concurrency, and the report on it.

settings -> schedule -> servers -> load -> results.json -> summary -> advice, tables and plots
"""
