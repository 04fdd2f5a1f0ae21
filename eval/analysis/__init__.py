"""Metrics and statistics: pure functions of stored cells and their rows."""
