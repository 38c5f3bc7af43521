"""The OpenAI and vLLM endpoints, one file per family."""
