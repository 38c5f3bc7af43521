"""Changes to a running server: pauses, sleep, weights and adapters."""
