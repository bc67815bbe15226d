"""The viewer's routes, and their guards.

Every address starts with a secret token, since anyone on a shared login node can reach a loopback
port. A cookie would not do: browsers send it to every port of the host.
"""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from flask import Flask, Response, abort, redirect, request, send_file, send_from_directory
from xstatic.pkg import leaflet

from pachi.datasets.reviews import MAX_NOTE_CHARACTERS, add_review, read_reviews
from pachi.errors import InputError, PachiError, SlideError
from pachi.models.description import CATEGORY, Description
from pachi.reports.html import render
from pachi.store.layout import EXPORTS, REPORTS, Layout
from pachi.viewer.case import Case

PREFIX = "pachi-"  # By which the pages know that they are served.
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_VALIDATION_SUFFIXES = (".csv", ".png", ".svg")
_HEADERS = {
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Cohort(Protocol):
    layout: Layout

    @property
    def model(self) -> Description: ...

    def case(self, slide_id: str) -> Case | None: ...

    def has(self, slide_id: str) -> bool: ...

    def refresh(self) -> None:
        """Bring the cohort's tables up to date with the reviews."""


def _guard(token: str) -> None:
    # Any port: an SSH tunnel may end on another. A foreign name is a rebinding attack's.
    if urlsplit(f"//{request.host}").hostname not in _LOOPBACK:
        abort(403, "The viewer answers only to localhost.")
    if request.headers.get("Origin", f"http://{request.host}") != f"http://{request.host}":
        abort(403, "The viewer answers only its own pages.")
    if not secrets.compare_digest(request.path.split("/")[1].encode(), f"{PREFIX}{token}".encode()):
        abort(403, "Open the whole address that `pachi view` printed: it holds a token.")


def _result_file(cohort: Cohort, name: str) -> Path | None:
    """Only files that pachi makes: a results folder may hold anything else, slides' labels too."""
    layout, path = cohort.layout, cohort.layout.root / name
    of_a_slide = any(
        path == layout.of(kind, slide_id := path.name.removesuffix(suffix)) and cohort.has(slide_id)
        for kind, (_, suffix) in (REPORTS | EXPORTS).items()
    )
    is_figure = path.parent == layout.root / "validation" and path.suffix in _VALIDATION_SUFFIXES
    if is_figure or path in layout.cohort_files.values():
        if path != layout.cohort_files["script"]:  # Every slide's page waits for that.
            cohort.refresh()
    elif not of_a_slide:
        return None
    is_inside = path.resolve() == layout.root.resolve() / name
    return path if is_inside and path.is_file() else None


def make_app(cohort: Cohort, token: str) -> Flask:
    app, root = Flask(__name__, static_folder=None), f"/{PREFIX}{token}"
    app.config["MAX_CONTENT_LENGTH"] = 16 * MAX_NOTE_CHARACTERS
    app.before_request(lambda: _guard(token))

    def route(path: str, method: str = "GET") -> Callable[[Any], Any]:
        return app.route(f"{root}/{path}", methods=[method])

    def case_of(slide_id: str) -> Case:
        return cohort.case(slide_id) or abort(404, "This cohort has no result for such a slide.")

    @app.after_request
    def with_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(PachiError)
    def explain(error: PachiError) -> Response:
        return Response(str(error), 400, mimetype="text/plain")

    @route("")
    def start() -> Any:
        return redirect("index.html")

    @route("<path:name>")
    def result_file(name: str) -> Response:
        return send_file(_result_file(cohort, name) or abort(404))

    @route("leaflet/<any('leaflet.js', 'leaflet.css'):name>")
    def library(name: str) -> Response:
        return send_from_directory(leaflet.BASE_DIR, name)

    @route("view/viewer.js")
    def script() -> Response:
        return send_file(Path(__file__).with_name("viewer.js"))

    @route("view/<slide_id>.html")
    def page(slide_id: str) -> str:
        case, model = case_of(slide_id), cohort.model
        about = case.describe() | {"reviews": case.said(read_reviews(cohort.layout.reviews))}
        return render(
            "viewer.html",
            model=model,
            task=model.tasks[CATEGORY],
            name=case.slide.name,
            about=about,
        )

    @route("view/<slide_id>/<int:halvings>/<int:column>/<int:row>.jpg")
    def picture(slide_id: str, **place: int) -> Response:
        if not ((pyramid := case_of(slide_id).pyramid) and pyramid.holds(**place)):
            abort(404)
        try:
            return Response(pyramid.picture(**place), mimetype="image/jpeg")
        except SlideError:
            abort(404, "This part of the slide cannot be read.")

    @route("view/<slide_id>/reviews", "POST")
    def review(slide_id: str) -> list[dict[str, Any]]:
        case, answer = case_of(slide_id), request.get_json()
        try:
            add_review(
                cohort.layout.reviews, case.review(answer if isinstance(answer, dict) else {})
            )
        except OSError as error:
            raise InputError(f"reviews.csv cannot be written to: {error.strerror}.") from error
        return case.said(read_reviews(cohort.layout.reviews))

    return app
