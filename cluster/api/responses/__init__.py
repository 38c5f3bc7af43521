"""The Responses API, and the store behind it."""
