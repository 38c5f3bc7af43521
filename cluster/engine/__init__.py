"""One copy of the model: scheduler, block pool and workers."""
