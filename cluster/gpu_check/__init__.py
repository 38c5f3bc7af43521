"""The sections of gpu.py. Each has a `run` that prints its findings and says whether it passed."""
