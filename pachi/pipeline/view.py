"""`pachi view`: a results folder, as its last run left it, behind the viewer."""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import waitress

from pachi.datasets.reviews import Review, add_review, remember_scans
from pachi.errors import InputError, PachiError
from pachi.models.description import Description
from pachi.pipeline.jobs.cohort import write_cohort
from pachi.pipeline.jobs.report import report_slides
from pachi.pipeline.lock import hold_lock
from pachi.pipeline.plan import Plan, last_number, load_plan
from pachi.pipeline.reviewed import with_reviews
from pachi.store.layout import Layout
from pachi.store.ownership import cohort_product, refuse_obstacles
from pachi.store.predictions import Predictions
from pachi.viewer.app import PREFIX, make_app
from pachi.viewer.case import Case

log = logging.getLogger(__name__)

OPEN_SLIDES = 4
THREADS = 6  # As many as a browser's connections.
PAUSE_SECONDS = 5  # After the last answer, until the tables are written unasked.


class ServedCohort:
    def __init__(self, layout: Layout) -> None:
        self.layout, self._state, self._tables = layout, threading.RLock(), threading.Lock()
        self._case = lru_cache(OPEN_SLIDES)(self._open)
        self._number, self._answered = 0, threading.Event()
        self._written: Plan | None = None
        self._follow_runs()

    def _follow_runs(self) -> None:
        if not (number := last_number(self.layout)):
            raise InputError(f"No run on slides has started in {self.layout.root}.")
        if number != self._number:
            plan = load_plan(self.layout.runs / str(number))
            if not any(job.scan for job in plan.jobs):
                raise InputError(
                    f"The pages in {self.layout.root} are from an earlier release. Run the command "
                    "that made them again, which keeps your reviews."
                )
            self._plan, self._number = plan, number
            self._jobs = {job.id: job for job in plan.jobs}
            self._read: tuple[int, int] | None = None
            self._is_open: dict[tuple[str, str], bool] = {}
            self._case.cache_clear()

    def _current(self) -> Plan:
        """The last run's plan, with the reviews as they are now."""
        with self._state:
            self._follow_runs()
            status = self.layout.reviews.stat() if self.layout.reviews.exists() else None
            if (stamp := (status.st_size, status.st_mtime_ns) if status else (0, 0)) != self._read:
                reviewed = with_reviews(self._plan.run, self._plan.jobs)
                remember_scans(self.layout.reviews, reviewed.scans)
                self._plan, self._read = replace(self._plan, jobs=reviewed.jobs), stamp
                self._jobs = {job.id: job for job in reviewed.jobs}
            return self._plan

    @property
    def model(self) -> Description:
        return self._plan.run.model

    def has(self, slide_id: str) -> bool:
        return slide_id in self._jobs

    def _open(self, slide_id: str) -> Case:
        run, job = self._plan.run, self._jobs[slide_id]
        if not run.is_settled(job):
            raise InputError(f"{job.slide.name} is not classified yet. Finish the run first.")
        fault = run.fault_store(job)
        store = Predictions(fault if fault.exists() else self.layout.of("store", slide_id))
        store.model = run.model
        return Case(job.slide, job.scan, store, run.rule)

    def case(self, slide_id: str) -> Case | None:
        with self._state:
            self._follow_runs()
            return self._case(slide_id) if self.has(slide_id) else None

    def reviews(self, slide_id: str) -> Sequence[Review]:
        with self._state:
            self._current()
            return self._jobs[slide_id].reviews

    def queue(self) -> list[str]:
        with self._state:
            plan, left = self._current(), []
            for job in plan.jobs:
                if (key := (job.id, job.reviews_key)) not in self._is_open:
                    receipt = plan.run.receipt(job)
                    if not plan.run.is_fresh(job, receipt):  # A run is still to report it.
                        continue
                    row = receipt["row"]
                    if not job.is_shown_by(receipt):
                        row = self._case(job.id).summary(job.reviews).figures
                    self._is_open[key] = not row["decided_by"]
                left += [job.id] * self._is_open[key]
            return left

    def answer(self, case: Case, answer: Mapping[str, Any]) -> None:
        with self._state:  # So that the second of a double click finds the first.
            if review := case.review(answer, self.reviews(case.slide.id)):
                add_review(self.layout.reviews, review)
        self._answered.set()

    def _write(self, plan: Plan) -> None:
        run, tables = plan.run, cohort_product(self.layout)
        receipts = list(map(run.receipt, plan.jobs))
        stale = [
            job
            for job, receipt in zip(plan.jobs, receipts, strict=True)
            if run.is_fresh(job, receipt) and not job.is_shown_by(receipt)
        ]
        if stale or not tables.is_current(run.cohort_key(plan.jobs, receipts)):
            with hold_lock(self.layout, "slides"):
                refuse_obstacles([tables, *map(run.product, stale)])
                list(report_slides(run, stale, None, 1))
                write_cohort(plan, tables.record().get("after", ""))

    def refresh(self) -> str:
        with self._tables:
            try:
                if (plan := self._current()) is not self._written:
                    self._write(plan)
                    self._written = plan
            except (PachiError, OSError) as error:
                trouble = f"The tables and pages may lack the latest reviews. {error}"
                log.warning("%s", trouble)
                return trouble
            return ""

    def keep_fresh(self) -> None:
        """For whoever reads the files from disk while the viewer runs."""
        while self._answered.wait():
            self._answered.clear()
            time.sleep(PAUSE_SECONDS)
            if not self._answered.is_set():
                self.refresh()


def _checked(proxy: str) -> str:
    parts = urlsplit(proxy)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment:
        raise InputError(
            f"--jupyter takes Jupyter's own address, such as https://hub.example.org/user/ana, "
            f"without /lab or a token; not {proxy!r}."
        )
    return proxy.rstrip("/").removesuffix("/lab").removesuffix("/tree")


def serve(layout: Layout, port: int, jupyter: str | None = None) -> None:
    proxy = _checked(jupyter) if jupyter else ""
    cohort, token = ServedCohort(layout), secrets.token_urlsafe(24)
    try:
        server = waitress.create_server(
            make_app(cohort, token, proxy), host="127.0.0.1", port=port, threads=THREADS
        )
    except (OSError, OverflowError, ValueError) as error:
        raise InputError(f"Port {port} cannot be used ({error}). Leave --port out.") from error
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    port = server.effective_port
    root = f"{proxy}/proxy/{port}" if proxy else f"http://127.0.0.1:{port}"
    print(f"Open {root}/{PREFIX}{token}/index.html")
    if not proxy:
        tunnel = f"ssh -L {port}:127.0.0.1:{port} {socket.gethostname()}"
        print(f"From another machine, first run: {tunnel}")
    print(f"Reviews go to {layout.reviews}. Ctrl+C stops the viewer.", flush=True)
    threading.Thread(target=cohort.keep_fresh, daemon=True).start()
    with suppress(KeyboardInterrupt):
        server.run()
    cohort.refresh()
