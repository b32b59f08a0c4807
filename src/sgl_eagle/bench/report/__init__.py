"""From a sweep's results to figures, tables, plots and advice."""
