"""Images in requests: getting their bytes, and giving them their tokens."""
