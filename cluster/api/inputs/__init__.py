"""What the endpoints share on the way in: from a body's fields to prompts and sampling parameters."""
