"""Descriptions of a model and of a worker. They need no torch."""
