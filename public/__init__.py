"""Seriatim: same request, same bytes."""
