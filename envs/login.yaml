# What runs Snakemake on a cluster's login node. The jobs get envs/pachi.yaml, and the two cannot
# be one: the Slurm plugin needs a newer numpy than tiatoolbox allows.
name: pachi-login
channels:
  - conda-forge
dependencies:
  - python=3.14
  - conda>=24.7
  - pip
  - pip:
      - snakemake==9.27.2
      - snakemake-executor-plugin-slurm==2.8.0
      - openpyxl==3.1.5
      - pydicom==3.0.1
