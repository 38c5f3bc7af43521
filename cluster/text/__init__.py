"""Between text and tokens: prompts in, events out."""
