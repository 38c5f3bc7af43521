"""What runs inside Serve's HTTP proxy, where a client's connection ends."""
