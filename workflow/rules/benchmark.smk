from pachi.training.inputs import BENCHMARKS as PACHI_BENCHMARKS


rule benchmark:
    """Run one of the paper's experiments into benchmarks/<name>."""
    input:
        downloaded=PACHI.dataset_marker("benchmark_{benchmark}", "downloaded"),
    output:
        done=touch(PACHI.dataset_marker("benchmark_{benchmark}", "done")),
    log:
        PACHI.dataset_log("benchmark_{benchmark}"),
    wildcard_constraints:
        benchmark="|".join(PACHI_BENCHMARKS),
    conda:
        PACHI.environment
    threads: PACHI.resources.threads("dataset")
    resources:
        **PACHI.resources.of("dataset"),
    params:
        job=PACHI.job,
        settings=PACHI.dataset_settings,
    shell:
        "{params.job:q} make --target benchmark_{wildcards.benchmark} --threads {threads} --settings {params.settings:q} 2>&1 | tee {log:q}"


for pachi_benchmark in PACHI_BENCHMARKS:

    rule:
        name:
            f"benchmark_{pachi_benchmark}"
        input:
            PACHI.dataset_marker(f"benchmark_{pachi_benchmark}", "done"),
