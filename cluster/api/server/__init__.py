"""The HTTP side of the API: routes, middleware, and reading and writing bodies."""
