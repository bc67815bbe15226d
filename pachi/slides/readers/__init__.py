"""A reader for each family of slide formats."""
