"""Tasks, methods, statistics and reports. `kshot.eval.api` has every command as a Python call."""
