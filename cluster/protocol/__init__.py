"""The data that crosses between an ingress, an engine and an output actor."""
