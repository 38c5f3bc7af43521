"""From a request's constraint to a compiled grammar, and the check of a finished answer."""
