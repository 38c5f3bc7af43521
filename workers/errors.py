"""Errors that stop a model from being served."""


class StartupError(Exception):
    """The model or the settings cannot be served. The message says why, and what to change."""
