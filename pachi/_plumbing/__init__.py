"""Shared plumbing: atomic files, child processes, progress and pixels."""
