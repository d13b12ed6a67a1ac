"""Grants blocks, receives KV, and decodes."""
