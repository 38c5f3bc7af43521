"""Tokens in, tokens out: generate and render."""
