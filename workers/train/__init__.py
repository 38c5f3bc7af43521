"""The exact trainer: the server's own forward pass, with gradients."""
