"""The `pachi` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pachi
from pachi._plumbing.processes import usable_cores
from pachi.config import PROJECT, load_settings
from pachi.errors import InputError, PachiError
from pachi.pipeline.jobs.main import set_up_process
from pachi.store.layout import Layout

_EXAMPLES = """examples:
  pachi run                                      the demo slide
  pachi run slides/ --results out --cores 16     a folder of slides
  pachi run sheet.csv --config mpp=0.25 exports=features
  pachi run --target train --config patches=DIR mpp=0.5 severity=normal,tumour
  pachi run slides/ --target embed --config encoder=uni
  pachi run sheet.csv --target train --config target=COLUMN
  pachi run slides/ --dry-run                    other options go to Snakemake
"""


def _show(text: str) -> None:
    """A reader such as `head` may leave early, which is no fault."""
    encoding = sys.stdout.encoding  # A batch job's locale may lack the letters of a slide's name.
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # Python flushes again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _config(args: argparse.Namespace) -> dict[str, Any]:
    config = {"slides": args.path, "results": getattr(args, "results", None)}
    for setting in args.config:
        name, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"--config takes NAME=VALUE, not {setting!r}. Put PATH before it.")
        config[name] = value
    return {name: value for name, value in config.items() if value is not None}


def _run(args: argparse.Namespace, passed_on: list[str]) -> int:
    config = _config(args)
    settings = load_settings(config)
    # Checked and absolute, so Snakemake cannot mistake a path for a number.
    given = [
        f"{name}={','.join(value) if isinstance(value, list) else '' if value is None else value}"
        for name, value in settings.pick(*config).items()
    ]
    target = args.target
    if target and "/" in target and "results" in config:  # Snakemake matches paths as spelt.
        target = os.path.abspath(target)
    command = [sys.executable, "-m", "snakemake", *filter(None, [target]), *passed_on]
    command += ["--snakefile", str(PROJECT / "workflow/Snakefile")]
    if not any(option.startswith("--workflow-profile") for option in passed_on):
        # By name, or a profiles/default in the working folder would be taken for it.
        command += ["--workflow-profile", str(PROJECT / "workflow/profiles/default")]
    command += ["--cores", str(args.cores or usable_cores()), "--config", *given]
    os.execv(sys.executable, command)


def _status(args: argparse.Namespace) -> int:
    from pachi.pipeline.status import describe

    _show(describe(Layout(Path(args.folder or args.results).absolute()), args.all))
    return 0


def _check(args: argparse.Namespace) -> int:
    from pachi.pipeline.check import check_cohort

    report, sound = check_cohort(load_settings(_config(args)), args.cores)
    _show(report)
    return 0 if sound else 1


def _view(args: argparse.Namespace) -> int:
    from pachi.pipeline.view import serve

    serve(Layout(Path(args.folder).absolute()), args.port, args.jupyter)
    return 0


def _compare(args: argparse.Namespace) -> int:
    from pachi.evaluation.comparison import compare

    _show(compare(Path(args.first), Path(args.second)))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("pachi", description=pachi.__doc__)
    parser.add_argument("--version", action="version", version=f"pachi {pachi.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, **options: Any) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=purpose, description=purpose, allow_abbrev=False, **options
        )

    raw = argparse.RawDescriptionHelpFormatter
    run = command(
        "run", "Classify slides and write their reports.", epilog=_EXAMPLES, formatter_class=raw
    )
    run.add_argument("path", nargs="?", help="a slide, a folder or a sheet (default: the demo)")
    run.add_argument("--results", metavar="DIR", help="where results go (default: results)")
    run.add_argument("--target", help="another target, such as train or results/reports/S1.csv")
    check = command("check", "Find a cohort's problems, and estimate its tiles, time and disk.")
    check.add_argument("path", help="a slide, a folder or a sheet")
    for shared in (run, check):
        shared.add_argument("--cores", type=int, metavar="N", help="default: all")
        shared.add_argument(
            "--config",
            nargs="+",
            action="extend",
            default=[],
            metavar="NAME=VALUE",
            help=f"settings, as listed in {PROJECT / 'config/README.md'}".replace("%", "%%"),
        )
    status = command("status", "Show which slides are done, waiting and failed, with reasons.")
    status.add_argument("folder", nargs="?", help="the results folder (default: results)")
    status.add_argument("--results", default="results", metavar="DIR", help="the same")
    status.add_argument("--all", action="store_true", help="list every slide that is not ok")
    view = command("view", "Zoom into the slides in a browser, and confirm or correct the calls.")
    view.add_argument("folder", nargs="?", default="results", help="the results folder")
    view.add_argument("--port", type=int, default=0, help="on loopback (default: any free one)")
    view.add_argument(
        "--jupyter", metavar="URL", help="the address of a Jupyter with jupyter-server-proxy"
    )
    compared = command("compare", "Compare two results folders on the slides that they share.")
    compared.add_argument("first", metavar="A", help="a results folder")
    compared.add_argument("second", metavar="B", help="another")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, passed_on = parser.parse_known_args(arguments)
    if passed_on and args.command != "run":
        parser.error(f"unrecognized arguments: {' '.join(passed_on)}")
    set_up_process()
    try:
        if args.command == "run":
            return _run(args, passed_on)
        others = {"status": _status, "check": _check, "view": _view, "compare": _compare}
        return others[args.command](args)
    except PachiError as error:
        print(f"pachi: {error}", file=sys.stderr)
        return 1
