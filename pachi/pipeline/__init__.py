"""What remains to be done, and the jobs that do it. The Snakefile imports this: keep it light."""
