"""Datasets, training and benchmarks."""
