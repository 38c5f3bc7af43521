"""The model runner: from a scheduler output to sampled tokens, on one rank."""
