"""Generation with no server: `LLM`, batch files and Ray Data."""
