"""Runs the real dispatch, scheduler and hand-off code on a simulated clock and network."""
