"""The Serve application: its deployments, and the handle that calls them."""
