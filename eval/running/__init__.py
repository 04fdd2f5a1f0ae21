"""Carries out a plan: keys, measurement, storage, progress, and the sharing of work among processes."""
