"""What to run: experiments, study files and presets, and the plan of cells that they stand for."""
