"""Which engines an ingress has, and which of them gets a request."""
