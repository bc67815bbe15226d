# These jobs work through a batch of the saved plan, which bounds the disk and loads the model once.
# Their outputs are markers, so that Snakemake deletes no finished slide when it retries a batch.


rule prepare:
    """Withdraw stale files, and fetch the network here, where there is a connection."""
    input:
        stamp=PACHI.slides.stamp,
        embeddings=PACHI.embeddings_for_model,
    output:
        done=touch(f"{PACHI.slides.run}/prepare.done"),
    log:
        f"{PACHI.slides.logs}/prepare.log",
    localrule: True
    conda:
        PACHI.environment
    params:
        job=PACHI.job,
        run=PACHI.slides.folder,
    shell:
        "{params.job:q} prepare --run {params.run:q} 2>&1 | tee {log:q}"


rule tile:
    """On a cluster, find tissue, fit the stain, and write a batch to temporary zarr stores."""
    input:
        prepared=f"{PACHI.slides.run}/prepare.done",
        room=ancient(PACHI.slides.earlier_batch),
    output:
        done=touch(f"{PACHI.slides.batch_markers}/tile-{{batch}}.done"),
    log:
        f"{PACHI.slides.batch_logs}/tile-{{batch}}.log",
    conda:
        PACHI.environment
    threads: PACHI.resources.threads("tile")
    resources:
        **PACHI.resources.of("tile"),
    params:
        job=PACHI.job,
        run=PACHI.slides.folder,
    shell:
        "{params.job:q} tile --run {params.run:q} --batch {wildcards.batch} --threads {threads} 2>&1 | tee {log:q}"


rule classify:
    """Run the model over a batch. On one machine, it also tiles and reports as it goes."""
    input:
        tiled=PACHI.slides.tiles,
    output:
        done=touch(f"{PACHI.slides.batch_markers}/classify-{{batch}}.done"),
    log:
        f"{PACHI.slides.batch_logs}/classify-{{batch}}.log",
    priority: 1
    conda:
        PACHI.environment
    threads: PACHI.resources.threads("classify")
    resources:
        **PACHI.resources.of("classify"),
    params:
        job=PACHI.job,
        run=PACHI.slides.folder,
    shell:
        "{params.job:q} classify --run {params.run:q} --batch {wildcards.batch} --threads {threads} 2>&1 | tee {log:q}"
