"""Testing any OpenAI-compatible server for the promise: same request, same bytes."""
