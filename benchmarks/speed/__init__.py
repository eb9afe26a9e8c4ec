"""Benchmarks of speed, memory and storage."""
