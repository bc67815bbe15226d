rule classify_patches:
    """Give every patch a row in patches.csv."""
    input:
        downloaded=PACHI.dataset_marker("patches", "downloaded"),
    output:
        done=touch(PACHI.dataset_marker("patches", "done")),
    log:
        PACHI.dataset_log("patches"),
    conda:
        PACHI.environment
    threads: PACHI.resources.threads("dataset")
    resources:
        **PACHI.resources.of("dataset"),
    params:
        job=PACHI.job,
        settings=PACHI.dataset_settings,
    shell:
        "{params.job:q} make --target patches --threads {threads} --settings {params.settings:q} 2>&1 | tee {log:q}"


rule patch_table:
    input:
        rules.classify_patches.output.done,
    output:
        table=PACHI.paths.root / "patches.csv",


rule check_patches:
    """Fail while any patch has failed, once patches.csv is written."""
    input:
        table=rules.patch_table.output.table,
    output:
        done=touch(PACHI.dataset_marker("patches", "checked")),
    log:
        PACHI.dataset_log("patches", ".check"),
    retries: 0
    localrule: True
    conda:
        PACHI.environment
    params:
        job=PACHI.job,
        settings=PACHI.dataset_settings,
    shell:
        "{params.job:q} check_patches --settings {params.settings:q} 2>&1 | tee {log:q}"
