# Training, benchmarks and patches. Each is one job, whose product replaces the earlier one only
# when it is whole, so it too is known to Snakemake by a marker.

for target in [
    "train",
    "train_subtypes",
    *(f"benchmark_{name}" for name in BENCHMARKS),
]:

    rule:
        name:
            target
        input:
            director.errand(target),


rule download:
    """Fetch a public dataset. An interrupted download resumes."""
    output:
        dataset=directory(f"{RESULTS}/datasets/{{name,bach|breakhis}}"),
    log:
        f"{RESULTS}/logs/download-{{name}}.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=director.job,
    shell:
        "{params.job:q} download --folder {output.dataset:q} 2>&1 | tee {log:q}"


rule fetch_backbones:
    """Fetch pretrained weights, here where there is a network connection."""
    output:
        done=temp(touch(f"{ERRANDS}/{{kind}}.{{key}}.{{time}}.fetched")),
    log:
        f"{RESULTS}/logs/errands/{{kind}}.{{key}}.{{time}}.fetch.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=director.job,
        settings=director.errand_settings,
    shell:
        "{params.job:q} fetch --kind {wildcards.kind} --settings {params.settings:q} 2>&1 | tee {log:q}"


rule errand:
    """Train a model, run a benchmark, or classify patches."""
    input:
        dataset=ancient(director.dataset),
        backbones=rules.fetch_backbones.output.done,
    output:
        done=temp(touch(f"{ERRANDS}/{{kind}}.{{key}}.{{time}}.done")),
    log:
        f"{RESULTS}/logs/errands/{{kind}}.{{key}}.{{time}}.log",
    conda:
        ENVIRONMENT
    threads: director.threads("errand")
    resources:
        mem_mb=director.memory_mb("errand"),
        runtime=director.minutes("errand"),
        gpu=director.gpu,
        gres=director.gres,
        slurm_partition=director.gpu_partition,
    params:
        job=director.job,
        settings=director.errand_settings,
    shell:
        "{params.job:q} errand --kind {wildcards.kind} --key {wildcards.key} --threads {threads} --settings {params.settings:q} 2>&1 | tee {log:q}"


rule patches_verdict:
    """Fail while any patch has failed, once patches.csv is written."""
    input:
        director.errand("patches"),
    output:
        done=temp(touch(f"{ERRANDS}/patches-verdict.done")),
    log:
        f"{RESULTS}/logs/patches-verdict.log",
    retries: 0
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=director.job,
        settings=director.errand_settings,
    shell:
        "{params.job:q} patches_verdict --settings {params.settings:q} 2>&1 | tee {log:q}"
