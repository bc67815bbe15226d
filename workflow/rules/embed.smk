# The batches of slides.smk, for an encoder alone. A batch's last step writes its receipts.


rule prepare_embed:
    """Withdraw stale embeddings, and fetch the encoder here, where there is a connection."""
    input:
        stamp=PACHI.embed.stamp,
    output:
        done=touch(f"{PACHI.embed.run}/prepare.done"),
    log:
        f"{PACHI.embed.logs}/prepare.log",
    localrule: True
    conda:
        PACHI.environment
    params:
        job=PACHI.job,
        run=PACHI.embed.folder,
    shell:
        "{params.job:q} prepare --run {params.run:q} 2>&1 | tee {log:q}"


rule tile_for_embed:
    """On a cluster, write a batch of slides to temporary zarr stores at the encoder's scale."""
    input:
        prepared=f"{PACHI.embed.run}/prepare.done",
        room=ancient(PACHI.embed.earlier_batch),
    output:
        done=touch(f"{PACHI.embed.batch_markers}/tile-{{batch}}.done"),
    log:
        f"{PACHI.embed.batch_logs}/tile-{{batch}}.log",
    conda:
        PACHI.environment
    threads: PACHI.embed.resources.threads("tile")
    resources:
        **PACHI.embed.resources.of("tile"),
    params:
        job=PACHI.job,
        run=PACHI.embed.folder,
    shell:
        "{params.job:q} tile --run {params.run:q} --batch {wildcards.batch} --threads {threads} 2>&1 | tee {log:q}"


rule embed_slides:
    """Run the encoder over a batch, and write each slide's embeddings."""
    input:
        tiled=PACHI.embed.tiles,
    output:
        done=touch(f"{PACHI.embed.batch_markers}/report-{{batch}}.done"),
    log:
        f"{PACHI.embed.batch_logs}/embed-{{batch}}.log",
    priority: 1
    conda:
        PACHI.environment
    threads: PACHI.embed.resources.threads("classify")
    resources:
        **PACHI.embed.resources.of("classify"),
    params:
        job=PACHI.job,
        run=PACHI.embed.folder,
    shell:
        "{params.job:q} classify --run {params.run:q} --batch {wildcards.batch} --threads {threads} 2>&1 | tee {log:q}"


rule slide_embeddings:
    input:
        batch=PACHI.embed.batch_of_slide,
    output:
        str(PACHI.embed.paths.of("embedding", "{slide}")),
    wildcard_constraints:
        slide="[^/]+",


rule all_embedded:
    input:
        batches=PACHI.embed.all_batches,
    output:
        done=touch(f"{PACHI.embed.run}/reported.done"),


rule embedding_table:
    """Give every slide a row, with the reason if it has no embeddings."""
    input:
        reported=PACHI.embed.all_reported,
    output:
        table=PACHI.embed.paths.cohort_files["cohort"],
    log:
        f"{PACHI.embed.logs}/table.log",
    localrule: True
    conda:
        PACHI.environment
    params:
        job=PACHI.job,
        run=PACHI.embed.folder,
    shell:
        "{params.job:q} cohort --run {params.run:q} --after={input.reported:q} 2>&1 | tee {log:q}"


rule check_embeddings:
    """Fail while any slide has failed, once all the others are embedded."""
    input:
        table=rules.embedding_table.output.table,
    output:
        done=touch(f"{PACHI.embed.paths.state}/slides.checked"),
    log:
        f"{PACHI.embed.logs}/check_failures.log",
    retries: 0
    localrule: True
    conda:
        PACHI.environment
    params:
        job=PACHI.job,
    shell:
        "{params.job:q} check_failures --table={input.table:q} 2>&1 | tee {log:q}"


rule embed:
    """Write every slide's features to embeddings/<encoder>/."""
    input:
        reported=PACHI.embed.all_reported,
        checked=rules.check_embeddings.output.done,
