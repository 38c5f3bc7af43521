"""What the endpoints share on the way out: handlers, limits, event ids and statistics."""
