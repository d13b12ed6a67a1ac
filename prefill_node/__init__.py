"""Asks a decode node for blocks, prefills the prompt, and commits its KV."""
