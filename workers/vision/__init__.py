"""From an image file to the embeddings that stand in its prompt."""
