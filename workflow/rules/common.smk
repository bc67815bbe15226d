import os
import runpy

# A clone uses its own package. A Snakefile that is read from a git host uses the installed one.
PACHI_LOADER = str(workflow.current_basedir.join("../scripts/job.py"))
if os.path.isfile(PACHI_LOADER):
    runpy.run_path(PACHI_LOADER)

from pachi.config import PROJECT as PACHI_PROJECT
from pachi.pipeline.invocation import is_standalone
from pachi.pipeline.workflow import plan_workflow

# Another workflow's settings and report are its own.
if is_standalone(workflow):

    configfile: str(PACHI_PROJECT / "config/config.yaml")

    report: "../report/workflow.rst"

    onerror:
        PACHI.stop_with_summary()


PACHI = plan_workflow(config, workflow, rules)
