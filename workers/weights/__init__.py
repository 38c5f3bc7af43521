"""Finding, identifying and reading checkpoints."""
