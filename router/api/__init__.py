"""The HTTP side of the router: routes, request bodies and responses."""
