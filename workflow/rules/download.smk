# Training, benchmarks and patches are one job each, after this one. Their products replace earlier
# ones only when whole, so they give Snakemake a marker: it would delete a declared output first.


rule download:
    """Fetch a job's backbones and public dataset here, where there is a connection."""
    input:
        stamp=PACHI.dataset_stamp,
    output:
        done=touch(f"{PACHI.paths.state}/jobs/{{job}}.downloaded"),
    log:
        f"{PACHI.paths.logs}/{{job}}.download.log",
    localrule: True
    conda:
        PACHI.environment
    params:
        job=PACHI.job,
        target=PACHI.dataset_target,
        settings=PACHI.dataset_settings,
    shell:
        "{params.job:q} download --target {params.target} --settings {params.settings:q} 2>&1 | tee {log:q}"
