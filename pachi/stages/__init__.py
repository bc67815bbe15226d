"""The way of a batch of slides through the workflow: tile, classify, report."""
