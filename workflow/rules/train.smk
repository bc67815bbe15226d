rule train:
    """Train a model into models/<name>."""
    input:
        downloaded=PACHI.dataset_marker("train", "downloaded"),
    output:
        done=touch(PACHI.dataset_marker("train", "done")),
    log:
        PACHI.dataset_log("train"),
    conda:
        PACHI.environment
    threads: PACHI.resources.threads("dataset")
    resources:
        **PACHI.resources.of("dataset"),
    params:
        job=PACHI.job,
        settings=PACHI.dataset_settings,
    shell:
        "{params.job:q} make --target train --threads {threads} --settings {params.settings:q} 2>&1 | tee {log:q}"


rule train_subtypes:
    """Retrain a model's subtypes on BreaKHis."""
    input:
        downloaded=PACHI.dataset_marker("train_subtypes", "downloaded"),
    output:
        done=touch(PACHI.dataset_marker("train_subtypes", "done")),
    log:
        PACHI.dataset_log("train_subtypes"),
    conda:
        PACHI.environment
    threads: PACHI.resources.threads("dataset")
    resources:
        **PACHI.resources.of("dataset"),
    params:
        job=PACHI.job,
        settings=PACHI.dataset_settings,
    shell:
        "{params.job:q} make --target train_subtypes --threads {threads} --settings {params.settings:q} 2>&1 | tee {log:q}"
