"""The path of a token from an engine back to its ingress."""
