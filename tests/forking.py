"""Snakemake in a child of this process, which spares each command its imports."""

import multiprocessing
import os
import sys
import tempfile

from snakemake import cli
from support import snakemake_command


def in_child(folder, arguments):
    """The exit code, and all that was printed."""

    def run():
        os.chdir(folder)
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        for stream in (1, 2):
            os.dup2(printed.fileno(), stream)
        cli.main(arguments)

    with tempfile.TemporaryFile("a+") as printed:
        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        child.join()
        printed.seek(0)
        return child.exitcode, printed.read()


def forked(folder, *arguments, **config):
    return in_child(folder, snakemake_command(*arguments, **config)[3:])
