"""`pachi view`: a results folder, as its last run left it, behind the viewer."""

import logging
import secrets
import socket
import threading
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import waitress

from pachi.errors import InputError, PachiError
from pachi.models.description import Description
from pachi.pipeline.jobs.cohort import write_cohort
from pachi.pipeline.lock import hold_lock
from pachi.pipeline.plan import last_number, load_plan
from pachi.store.layout import Layout
from pachi.store.ownership import cohort_product
from pachi.store.predictions import Predictions
from pachi.viewer.app import PREFIX, make_app
from pachi.viewer.case import Case

log = logging.getLogger(__name__)

OPEN_SLIDES = 4
THREADS = 6  # As many as a browser's connections.


class ServedCohort:
    def __init__(self, layout: Layout) -> None:
        self.layout, self._tables, self._opening = layout, threading.Lock(), threading.Lock()
        self._case = lru_cache(OPEN_SLIDES)(self._open)
        self._number, self._reviews_size = 0, -1
        self._follow_runs()

    def _follow_runs(self) -> None:
        if not (number := last_number(self.layout)):
            raise InputError(f"No run on slides has started in {self.layout.root}.")
        if number != self._number:
            self._plan = load_plan(self.layout.runs / str(number))
            self._jobs, self._number = {job.id: job for job in self._plan.jobs}, number
            self._case.cache_clear()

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
        return Case(job.slide, store, run.rule)

    def case(self, slide_id: str) -> Case | None:
        with self._opening:
            self._follow_runs()
            return self._case(slide_id) if self.has(slide_id) else None

    def refresh(self) -> None:
        """Write the cohort's tables again if reviews were added. A run at work does that itself."""
        with self._tables:
            size = self.layout.reviews.stat().st_size if self.layout.reviews.exists() else 0
            with self._opening:
                self._follow_runs()
            if size == self._reviews_size:
                return
            plan, product = (
                replace(self._plan, run=replace(self._plan.run)),
                cohort_product(self.layout),
            )
            try:
                key = plan.run.cohort_key(plan.jobs, list(map(plan.run.receipt, plan.jobs)))
                if size and not product.is_current(key):
                    with hold_lock(self.layout, "slides"):
                        write_cohort(plan, product.record().get("after", ""))
                self._reviews_size = size
            except (PachiError, OSError) as error:
                log.warning(
                    "The cohort's tables will show the reviews after the next run. %s", error
                )


def serve(layout: Layout, port: int) -> None:
    cohort, token = ServedCohort(layout), secrets.token_urlsafe(24)
    try:
        server = waitress.create_server(
            make_app(cohort, token), host="127.0.0.1", port=port, threads=THREADS
        )
    except (OSError, OverflowError, ValueError) as error:
        raise InputError(f"Port {port} cannot be used ({error}). Leave --port out.") from error
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    port = server.effective_port
    print(f"Open http://127.0.0.1:{port}/{PREFIX}{token}/index.html")
    print(f"From another machine, first run: ssh -L {port}:127.0.0.1:{port} {socket.gethostname()}")
    print(f"Reviews go to {layout.reviews}. Ctrl+C stops the viewer.", flush=True)
    with suppress(KeyboardInterrupt):
        server.run()
    cohort.refresh()
