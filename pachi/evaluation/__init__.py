"""Metrics, folds and validation against labels."""
