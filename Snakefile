include: "workflow/Snakefile"


rule default:
    input:
        PACHI.default_targets,
