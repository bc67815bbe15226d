"""The viewer's routes, and their guards.

Every address starts with a secret token, since anyone on a shared login node can reach a loopback
port. A cookie would not do: browsers send it to every port of the host.
"""

import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from flask import Flask, Response, abort, redirect, request, send_file, send_from_directory
from markupsafe import escape
from werkzeug.exceptions import HTTPException
from xstatic.pkg import leaflet

from pachi.datasets.reviews import MAX_NOTE_CHARACTERS, Review
from pachi.errors import InputError, PachiError, SlideError
from pachi.models.description import CATEGORY, Description
from pachi.reports.html import render
from pachi.store.layout import EXPORTS, REPORTS, Layout
from pachi.viewer.case import Case

PREFIX = "pachi-"  # By which the pages know that they are served.
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_VALIDATION_SUFFIXES = (".csv", ".png", ".svg")
_PLAIN_WORDS = {
    404: "The viewer has no such page or file. Go back to the list of slides.",
    500: "The viewer met a fault. Its terminal says more.",
}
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

    def reviews(self, slide_id: str) -> Sequence[Review]: ...

    def queue(self) -> list[str]:
        """The ids of the slides that are not decided."""

    def answer(self, case: Case, answer: Mapping[str, Any]) -> None: ...

    def refresh(self) -> str:
        """Bring the files up to date with the reviews. Returns why that could not be done."""


def _guard(token: str, proxy: str) -> None:
    """A proxy passes on the browser's own Host and Origin."""
    outer = urlsplit(proxy.lower())
    is_proxied = bool(proxy) and request.host.lower() == outer.netloc
    # Any port: an SSH tunnel may end on another. A foreign name is a rebinding attack's.
    if not is_proxied and urlsplit(f"//{request.host}").hostname not in _LOOPBACK:
        abort(403, "The viewer answers only to localhost. Behind Jupyter, start it with --jupyter.")
    own = f"{outer.scheme}://{outer.netloc}" if is_proxied else f"http://{request.host}"
    if request.headers.get("Origin", own) != own:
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
    is_ours = is_figure or of_a_slide or path in layout.cohort_files.values()
    return path if is_ours and path.resolve() == layout.root.resolve() / name else None


def make_app(cohort: Cohort, token: str, proxy: str = "") -> Flask:
    app, root = Flask(__name__, static_folder=None), f"/{PREFIX}{token}"
    app.config["MAX_CONTENT_LENGTH"] = 16 * MAX_NOTE_CHARACTERS
    app.before_request(lambda: _guard(token, proxy))

    def route(path: str, method: str = "GET") -> Callable[[Any], Any]:
        return app.route(f"{root}/{path}", methods=[method])

    def case_of(slide_id: str) -> Case:
        return cohort.case(slide_id) or abort(404)

    def answers(case: Case) -> dict[str, Any]:
        return case.answers(cohort.reviews(case.slide.id)) | {"queue": cohort.queue()}

    @app.after_request
    def with_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(PachiError)
    def explain(error: PachiError) -> Response:
        return Response(str(error), 400, mimetype="text/plain")

    @app.errorhandler(HTTPException)
    def in_plain_words(error: HTTPException) -> Response:
        text = _PLAIN_WORDS.get(error.code or 500, error.description)
        return Response(text, error.code, mimetype="text/plain")

    @route("")
    def start() -> Any:
        return redirect("index.html")

    @route("<path:name>")
    def result_file(name: str) -> Response:
        path, files = _result_file(cohort, name) or abort(404), cohort.layout.cohort_files
        trouble = "" if path == files["script"] else cohort.refresh()  # Every slide waits for that.
        if not path.is_file():
            abort(404)
        if trouble and path.suffix == ".html":
            notice = f'<body><p class="notice failed">{escape(trouble)}</p>'
            return Response(path.read_text("utf-8").replace("<body>", notice, 1))
        return send_file(path)

    @route("leaflet/<any('leaflet.js', 'leaflet.css'):name>")
    def library(name: str) -> Response:
        return send_from_directory(leaflet.BASE_DIR, name)

    @route("view/<any('map.js', 'viewer.js'):name>")
    def script(name: str) -> Response:
        return send_file(Path(__file__).with_name(name))

    @route("view/<slide_id>.html")
    def page(slide_id: str) -> str:
        case, model = case_of(slide_id), cohort.model
        about = case.describe() | answers(case)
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
            abort(404)

    @route("view/<slide_id>/reviews", "POST")
    def review(slide_id: str) -> dict[str, Any]:
        case, answer = case_of(slide_id), request.get_json()
        try:
            cohort.answer(case, answer if isinstance(answer, dict) else {})
        except OSError as error:
            raise InputError(f"reviews.csv cannot be written to: {error.strerror}.") from error
        return answers(case)

    return app
