"""Responses as numbered events, and the store that every ingress replica shares."""
