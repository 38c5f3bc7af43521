"""`seriatim run-batch`."""
