"""Settling which tiles a GPU uses: first those that give the same bits, and of those the fastest."""
