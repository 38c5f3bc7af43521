"""The `seriatim` command."""
