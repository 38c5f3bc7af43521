"""Running on Ray: starting it, guarding it, logs, ports and timeouts."""
