"""Dispatches requests to nodes, and owns each request to its end."""
