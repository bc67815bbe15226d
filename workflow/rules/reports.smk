from pachi.store.layout import REPORTS as PACHI_REPORTS


rule report_slides:
    """Call each slide of a batch, and write its tables, pictures and page."""
    input:
        predictions=PACHI.slides.predictions,
        # For a batch that a checkpoint adds once `prepare` has run.
        stamp=PACHI.slides.stamp,
    output:
        done=touch(f"{PACHI.slides.batch_markers}/report-{{batch}}.done"),
    log:
        f"{PACHI.slides.batch_logs}/report-{{batch}}.log",
    priority: 2
    conda:
        PACHI.environment
    threads: PACHI.resources.threads("report")
    resources:
        **PACHI.resources.of("report"),
    params:
        job=PACHI.job,
        run=PACHI.slides.folder,
    shell:
        "{params.job:q} report --run {params.run:q} --batch {wildcards.batch} --threads {threads} 2>&1 | tee {log:q}"


rule slide_files:
    """A slide's files, which its batch writes. With no command, this costs no process or cluster job."""
    input:
        batch=PACHI.slides.batch_of_slide,
    output:
        **{kind: PACHI.pattern(kind) for kind in PACHI_REPORTS},
    wildcard_constraints:
        slide="[^/]+",
    priority: 3
    message:
        "The files of {wildcards.slide}: {output}"


for pachi_kind in ["store", *PACHI.settings.exports]:

    rule:
        name:
            f"slide_{pachi_kind.replace('-', '_')}"
        input:
            batch=PACHI.slides.batch_of_slide,
        output:
            PACHI.output(pachi_kind),
        wildcard_constraints:
            slide="[^/]+",


rule all_reported:
    input:
        batches=PACHI.slides.all_batches,
    output:
        done=touch(f"{PACHI.slides.run}/reported.done"),


rule cohort:
    """Write the tables and the page that span all slides."""
    input:
        reported=PACHI.slides.all_reported,
    output:
        cohort=report(
            str(PACHI.paths.cohort_files["cohort"]),
            caption="../report/cohort.rst",
            category="Cohort",
        ),
        patients=report(
            str(PACHI.paths.cohort_files["patients"]),
            caption="../report/patients.rst",
            category="Cohort",
        ),
        summary=report(
            str(PACHI.paths.cohort_files["summary"]),
            caption="../report/summary.rst",
            category="Cohort",
        ),
        foci=PACHI.paths.cohort_files["foci"],
        page=PACHI.paths.cohort_files["page"],
        script=PACHI.paths.cohort_files["script"],
        methods=PACHI.paths.cohort_files["methods"],
    log:
        f"{PACHI.slides.logs}/cohort.log",
    localrule: True
    conda:
        PACHI.environment
    params:
        job=PACHI.job,
        run=PACHI.slides.folder,
    shell:
        "{params.job:q} cohort --run {params.run:q} --after={input.reported:q} 2>&1 | tee {log:q}"


rule check_failures:
    """Fail while any slide has failed, once every report is written."""
    input:
        cohort=rules.cohort.output.cohort,
        others=rules.cohort.output,
    output:
        done=touch(f"{PACHI.paths.state}/slides.checked"),
    log:
        f"{PACHI.slides.logs}/check_failures.log",
    retries: 0
    localrule: True
    conda:
        PACHI.environment
    params:
        job=PACHI.job,
    shell:
        "{params.job:q} check_failures --table={input.cohort:q} 2>&1 | tee {log:q}"
