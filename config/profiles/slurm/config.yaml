# snakemake --profile config/profiles/slurm --config slides=PATH
# The rules set their own memory, time and GPU requests; docs/cluster.md says how to change them.
executor: slurm
software-deployment-method: conda
jobs: 50
local-cores: 2
retries: 2
latency-wait: 60
# Classifying goes to the partition that the gpu_partition setting names. For the other jobs:
# default-resources:
#   slurm_account: my-project
#   slurm_partition: cpu
