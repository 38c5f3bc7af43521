"""Following a compiled grammar, one token at a time."""
