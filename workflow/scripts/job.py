"""Runs a job on the pachi that this workflow came with, whichever Python the job is given."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

if "pachi" not in sys.modules:
    # Loaded by its path: adding its parent to sys.path would bring the host's packages along.
    project = Path(__file__).resolve().parents[2]
    package = project / "pachi" if (project / "pachi").is_dir() else project.parent
    spec = spec_from_file_location("pachi", package / "__init__.py")
    assert spec and spec.loader
    sys.modules["pachi"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["pachi"])

if __name__ == "__main__":
    from pachi.pipeline.jobs.main import main

    sys.exit(main())
