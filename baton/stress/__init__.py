"""Workloads, benchmarks and the simulator."""
