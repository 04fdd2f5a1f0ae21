"""Tasks, methods, statistics and reports."""
