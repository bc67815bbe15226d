"""What Snakemake was asked to do. The only module that looks at its ``workflow`` object."""

import logging
import os
import sys
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import cached_property, wraps
from pathlib import Path
from typing import Any

from pachi.config import PROJECT, Settings, defaults, load_settings
from pachi.errors import PachiError, naming_disk_errors
from pachi.store.layout import Layout

log = logging.getLogger(__name__)


def stops_cleanly[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Users' mistakes get their message. Snakemake would add a traceback to any other exception."""

    @wraps(function)
    def guarded(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            with naming_disk_errors():
                return function(*args, **options)
        except PachiError as error:
            raise SystemExit(f"\npachi: {error}\n") from None

    return guarded


def is_standalone(workflow: Any) -> bool:
    """False where another workflow includes this one, or uses it as a module."""
    ours = {(PROJECT / name).resolve() for name in ("Snakefile", "workflow/Snakefile")}
    return Path(workflow.main_snakefile).resolve() in ours


def _own_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Another workflow's config holds that workflow's settings too."""
    if isinstance(config.get("pachi"), Mapping):
        return dict(config["pachi"])
    ours = defaults()
    for name in config.keys() - ours:
        if close := get_close_matches(str(name).lower(), ours, 1, cutoff=0.8):
            log.warning("%s is not a setting of pachi. Did you mean %s?", name, close[0])
    return {name: value for name, value in config.items() if name in ours}


class Invocation:
    """Most of this is known only once the DAG is being built, after the Snakefile is read."""

    def __init__(self, config: Mapping[str, Any], workflow: Any, rules: Any) -> None:
        self._workflow, self._rules = workflow, rules
        # A workflow that includes this one may well have an `all` of its own.
        taken = workflow.modifier.is_main_snakefile() and workflow.is_rule("all")
        self.all_rule = "pachi_all" if taken else "all"
        config = config if is_standalone(workflow) else _own_part(config)
        load_settings(config)
        # As typed, so that odd characters in the working folder's name never reach the DAG.
        self.results = os.path.normpath(os.path.expanduser(config.get("results") or "results"))
        # A module's `prefix` is put before every path of its rules, so the jobs must write there.
        prefixed = workflow.modifier.path_modifier.replace_prefix(f"{self.results}/")
        self.prefixed = Layout(Path(prefixed))
        self.settings: Settings = load_settings({**config, "results": prefixed})

    @property
    def is_main(self) -> bool:
        """False in a cluster job, which reads the Snakefile again."""
        return bool(self._workflow.is_main_process)

    @property
    def runs_jobs(self) -> bool:
        """False for a dry run, `--dag`, `--summary` and the like, which must write nothing."""
        workflow = self._workflow
        return self.is_main and workflow.executor_plugin is not None and not workflow.dryrun

    @property
    def on_cluster(self) -> bool:
        return bool(self._workflow.non_local_exec or self._workflow.remote_exec)

    @property
    def cores(self) -> int:
        return int(self._workflow.resource_settings.cores or 1)

    @property
    def job_command(self) -> list[str]:
        """Under conda, `python` is the job's own environment."""
        methods = self._workflow.deployment_settings.deployment_method
        python = "python" if any(method.name == "CONDA" for method in methods) else sys.executable
        return [python, "-P", str(PROJECT / "workflow/scripts/job.py")]

    def _name(self, rule: str) -> str:
        """As the user types it, which a module's import may have changed."""
        rule = self.all_rule if rule == "all" else rule
        return str(getattr(self._rules, rule).rule.name)

    def asks_for(self, rule: str) -> bool:
        return self._name(rule) in self._workflow.dag_settings.targets

    @cached_property
    def _forced(self) -> set[str]:
        if self._workflow.touch:  # It runs no job, so what it expired would stay undone.
            return set()
        asked = self._workflow.dag_settings
        return {*asked.forcerun, *(asked.targets if asked.forcetargets else ())}

    def forces(self, *rules: str) -> bool:
        everything = self._workflow.dag_settings.forceall and not self._workflow.touch
        return everything or any(self._name(rule) in self._forced for rule in rules)

    @property
    def forced_files(self) -> set[Path]:
        return {Path(os.path.abspath(name)) for name in self._forced}

    def before_deleting(self, act: Callable[[set[Path], bool], None]) -> None:
        """Under `--delete-all-output`, ``act`` first gets the outputs, and the dry-run flag."""
        workflow, delete = self._workflow, self._workflow.delete_output

        def delete_output(only_temp: bool = False, dryrun: bool = False) -> None:
            build = workflow._build_dag

            def build_and_act() -> None:
                build()
                outputs = (file for job in workflow.dag.jobs for file in job.output)
                act({Path(os.path.abspath(file)) for file in outputs}, dryrun)

            workflow._build_dag = build if only_temp else build_and_act
            delete(only_temp=only_temp, dryrun=dryrun)

        workflow.delete_output = delete_output

    @property
    def failed_logs(self) -> list[list[Path]]:
        """The logs of each job that has failed."""
        return [list(map(Path, job.log)) for job in self._workflow.scheduler.failed]

    def limit(self, resource: str, count: int) -> None:
        self._workflow.register_resource(resource, count)
