"""The routes by which a trainer or an operator changes a running server."""
