"""Bringing a rank up on its device."""
