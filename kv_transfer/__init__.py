"""Moves KV from a prefill node to a decode node, as raw frames over gRPC."""
