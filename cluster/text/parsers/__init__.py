"""Reading reasoning and tool calls out of a reply, one token at a time."""
