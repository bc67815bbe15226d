# Snakemake reads this by itself. A workflow that imports pachi can copy it to its own
# profiles/default/.

# The same command goes on after a kill: pachi has its own lock, which ends with its process.
nolock: true
rerun-incomplete: true
# One failed batch does not stop the others.
keep-going: true
# The default scheduler starts a solver for every choice of jobs.
scheduler: greedy
