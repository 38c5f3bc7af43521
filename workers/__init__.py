"""One rank of a model: weights, KV cache, forward pass and sampling."""
