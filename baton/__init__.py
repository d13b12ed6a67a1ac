"""Baton serves language models with prefill and decode on separate nodes.

Every module whose name starts with an underscore is private. The README lists what is public.
"""
