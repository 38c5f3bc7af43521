"""Tensor and expert parallelism: who owns what, and the collectives between ranks."""
