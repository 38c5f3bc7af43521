"""Executors, which carry an engine's calls to its workers."""
