import runpy

runpy.run_path(str(workflow.current_basedir.join("../scripts/job.py")))

from pachi.pipeline.director import Director
from pachi.training.inputs import BENCHMARKS
from pachi.config import PROJECT


configfile: str(PROJECT / "config/config.yaml")


director = Director(config, workflow)
RESULTS, RUNS, ERRANDS = director.results, director.runs, director.errands
ENVIRONMENT = str(PROJECT / "envs/pachi.yaml")


wildcard_constraints:
    run=r"\d+",
    batch=r"\d+",
    kind=r"[a-z0-9_]+",
    key=r"[0-9a-f]+",
    time=r"\d+",
