# A job works through a batch of the saved plan, and its output is a marker. The slides' own files
# are not declared, so that Snakemake never deletes a finished slide when it retries the batch.


rule prepare:
    """Fetch and convert the network, here where there is a network connection."""
    output:
        done=touch(f"{RUNS}/{{run}}/prepare.done"),
    log:
        f"{RESULTS}/logs/{{run}}/prepare.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=director.job,
        run=director.run_folder,
    shell:
        "{params.job:q} prepare --run {params.run:q} 2>&1 | tee {log:q}"


rule tile:
    """Find tissue, fit the stain, and write a batch of slides to temporary zarr stores."""
    input:
        prepared=f"{RUNS}/{{run}}/prepare.done",
        room=ancient(director.earlier_batch),
    output:
        done=touch(f"{RUNS}/{{run}}/tile-{{batch}}.done"),
    log:
        f"{RESULTS}/logs/{{run}}/tile-{{batch}}.log",
    conda:
        ENVIRONMENT
    threads: director.threads("tile")
    resources:
        mem_mb=director.memory_mb("tile"),
        runtime=director.minutes("tile"),
    params:
        job=director.job,
        run=director.run_folder,
    shell:
        "{params.job:q} tile --run {params.run:q} --batch {wildcards.batch} --threads {threads} 2>&1 | tee {log:q}"


rule classify:
    """Run the model over a batch, store its predictions, and delete its tiles."""
    input:
        tiled=f"{RUNS}/{{run}}/tile-{{batch}}.done",
    output:
        done=touch(f"{RUNS}/{{run}}/classify-{{batch}}.done"),
    log:
        f"{RESULTS}/logs/{{run}}/classify-{{batch}}.log",
    priority: 1
    conda:
        ENVIRONMENT
    threads: director.threads("classify")
    resources:
        mem_mb=director.memory_mb("classify"),
        runtime=director.minutes("classify"),
        gpu=director.gpu,
        gres=director.gres,
        slurm_partition=director.gpu_partition,
        local_gpus=director.local_gpus,
    params:
        job=director.job,
        run=director.run_folder,
    shell:
        "{params.job:q} classify --run {params.run:q} --batch {wildcards.batch} --threads {threads} 2>&1 | tee {log:q}"


rule report_slides:
    """Call each slide of a batch, and write its tables, pictures and page."""
    input:
        predictions=director.predictions,
    output:
        done=touch(f"{RUNS}/{{run}}/report-{{batch}}.done"),
    log:
        f"{RESULTS}/logs/{{run}}/report-{{batch}}.log",
    priority: 2
    conda:
        ENVIRONMENT
    threads: director.threads("report")
    resources:
        mem_mb=director.memory_mb("report"),
        runtime=director.minutes("report"),
    params:
        job=director.job,
        run=director.run_folder,
    shell:
        "{params.job:q} report --run {params.run:q} --batch {wildcards.batch} --threads {threads} 2>&1 | tee {log:q}"


rule cohort:
    """Write the tables and the page that span all slides."""
    input:
        reports=director.reports,
    output:
        cohort=report(
            f"{RESULTS}/cohort.csv", caption="../report/cohort.rst", category="Cohort"
        ),
        patients=report(
            f"{RESULTS}/patients.csv",
            caption="../report/patients.rst",
            category="Cohort",
        ),
        foci=f"{RESULTS}/foci.csv",
        page=f"{RESULTS}/index.html",
    log:
        f"{RESULTS}/logs/cohort.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=director.job,
        run=director.run_folder,
    shell:
        "{params.job:q} cohort --run {params.run:q} 2>&1 | tee {log:q}"


rule verdict:
    """Fail while any slide has failed, once every report is written."""
    input:
        cohort=rules.cohort.output,
    output:
        done=touch(f"{RUNS}/{{run}}/verdict.done"),
    log:
        f"{RESULTS}/logs/{{run}}/verdict.log",
    retries: 0
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=director.job,
        run=director.run_folder,
    shell:
        "{params.job:q} verdict --run {params.run:q} 2>&1 | tee {log:q}"
