"""Which slides there are and what remains to be done. The Snakefile imports this: keep it light."""
