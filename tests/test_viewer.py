"""`pachi view`, on a slide with a bounds offset and a square of carcinoma."""

import io
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
import synthetic
from browser import browser_page, needs_chromium, served
from PIL import Image
from playwright.sync_api import expect
from support import cohort, options_of, read_csv, run, settings_of
from synthetic import MPP, TILE, write_slide

from pachi.models.description import read_description
from pachi.pipeline.view import ServedCohort
from pachi.slides.pyramid import write_pyramid
from pachi.training.train import train
from pachi.viewer.app import make_app

OFFSET = (1000, 700)
ROOT = "/pachi-secret"


@pytest.fixture
def done(job):
    pixels = synthetic.section("nnnnn", "nnnXX", "nnnXX", "nnnnn")
    synthetic.write_leica(job["slides"] / "a.scn", pixels, MPP, OFFSET)
    write_slide(job["slides"] / "b.svs")
    (job["slides"] / "bad.svs").write_text("not a slide")
    job["slides"] /= "sheet.csv"
    job["slides"].write_text("path,label\na.scn,IDC\nb.svs,normal\nbad.svs,\n")
    run(**job)
    return job


@pytest.fixture
def client(done):
    return make_app(ServedCohort(settings_of(**done).layout), "secret").test_client()


def test_only_the_token_from_its_own_pages_on_loopback_is_answered(client, done):
    assert client.get(f"{ROOT}/index.html").status_code == 200
    for path in ("/", "/index.html", "/pachi-/index.html", "/pachi-secre/view/a/0/0/0.jpg", "/é"):
        assert client.get(path).status_code == 403
    assert client.get(f"{ROOT}/index.html", headers={"Host": "localhost:9000"}).status_code == 200
    assert client.get(f"{ROOT}/index.html", headers={"Host": "other.example"}).status_code == 403
    answer = {"label": "normal"}
    for origin in ("http://other.example", "http://localhost:1", "null"):
        posted = client.post(f"{ROOT}/view/a/reviews", json=answer, headers={"Origin": origin})
        assert posted.status_code == 403
    assert client.post(f"{ROOT}/view/a/reviews", data=answer).status_code == 415
    assert not (done["results"] / "reviews.csv").exists()


def test_behind_jupyter_only_its_address_is_answered_as_well(done):
    cohort = ServedCohort(settings_of(**done).layout)
    client = make_app(cohort, "secret", "https://Hub.example/user/ana").test_client()

    def post(host, origin, root=ROOT):
        headers = {"Host": host, "Origin": origin}
        return client.post(f"{root}/view/a/reviews", json={"label": "normal"}, headers=headers)

    refused = [
        post("other.example", "https://other.example"),
        post("hub.example", "https://other.example"),
        post("hub.example", "http://hub.example"),
        post("hub.example", "https://hub.example", "/pachi-wrong"),
    ]
    assert {(response.status_code, response.mimetype) for response in refused} == {
        (403, "text/plain")
    }
    assert not (done["results"] / "reviews.csv").exists()
    assert post("hub.example", "https://hub.example").status_code == 200
    with served(done["results"], "--jupyter", "https://hub.example/user/ana/lab") as (address, _):
        assert re.fullmatch(r"https://hub.example/user/ana/proxy/\d+/pachi-[\w-]{32}", address)


def test_a_slide_without_a_scale_or_of_another_stain_shows_its_image(job):
    pixels = synthetic.section("nnX", "nnX")
    write_pyramid(job["slides"] / "unscaled.svs", pixels, None)
    write_pyramid(job["slides"] / "grey.svs", pixels[..., 1:2].repeat(3, axis=2), MPP)
    rows = run(**job)
    assert [row["tiles"] for row in rows.values()] == ["0", "0"]
    client = make_app(ServedCohort(settings_of(**job).layout), "secret").test_client()
    for name in rows:
        for halvings, place in ((0, "1/1"), (2, "0/0")):
            picture = client.get(f"{ROOT}/view/{name}/{halvings}/{place}.jpg").data
            assert np.asarray(Image.open(io.BytesIO(picture))).std() > 15
    assert '"unitUm": null' in client.get(f"{ROOT}/view/unscaled.html").text


def test_a_page_says_when_it_could_not_be_brought_up_to_date(client, done):
    (done["results"] / "qupath/a.geojson").write_text("mine")
    assert client.post(f"{ROOT}/view/a/reviews", json={"label": "normal"}).status_code == 200
    assert "a.geojson has been changed" in client.get(f"{ROOT}/index.html").text
    (done["results"] / "qupath/a.geojson").unlink()
    assert "may lack" not in client.get(f"{ROOT}/index.html").text
    assert cohort(done["results"])["a"]["final_category"] == "normal"


def test_only_pachis_own_files_are_served(client, done):
    results = done["results"]
    for name in ("a_label.png", "heatmaps/macro.png"):
        (results / name).write_text("a patient's name")
    (results / "tiles/a.csv").unlink()
    (results / "tiles/a.csv").symlink_to(done["slides"])
    assert client.get(f"{ROOT}/heatmaps/a.png").status_code == 200
    for name in (
        *("a_label.png", "heatmaps/macro.png", "tiles/a.csv", "../slides/sheet.csv"),
        *(
            "validation/../../slides/sheet.csv",
            "%2e%2e/slides/sheet.csv",
            "stores/a.zarr/zarr.json",
        ),
        *(".pachi/runs/1/plan.json", "view/c.html", "view/a/99/0/0.jpg", "view/a/0/99/0.jpg"),
        *("view/a/label.jpg", "view/bad/0/0/0.jpg"),
    ):
        assert client.get(f"{ROOT}/{name}").status_code == 404, name
    assert "not a slide" in client.get(f"{ROOT}/view/bad.html").text


@pytest.mark.parametrize(
    "answer",
    [
        [],
        {"label": "x"},
        {"label": "normal", "note": "x" * 3000},
        {"label": "normal", "focus": 1, "x": 0, "y": 0},
    ],
)
def test_a_wrong_answer_is_refused_and_saves_nothing(client, done, answer):
    assert client.post(f"{ROOT}/view/a/reviews", json=answer).status_code == 400
    assert not (done["results"] / "reviews.csv").exists()


def test_a_slides_page_waits_for_no_table(client, done):
    client.post(f"{ROOT}/view/a/reviews", json={"label": "benign"})
    for name in ("view/b.html", "cohort.js"):
        assert client.get(f"{ROOT}/{name}").status_code == 200
    assert not cohort(done["results"])["a"]["review"]
    assert ",benign," in client.get(f"{ROOT}/summary.csv").text


def test_a_replaced_slide_is_not_shown_under_the_old_overlay(client, done):
    write_slide(done["slides"].with_name("b.svs"), seed=5)
    assert "has moved or changed" in client.get(f"{ROOT}/view/b.html").text
    assert client.get(f"{ROOT}/view/b/0/1/1.jpg").status_code == 404


def test_reviews_from_many_tabs_are_whole_and_outlast_a_kill_and_a_rerun(done):
    notes = [f'=note {n}, "quoted"' for n in range(24)]
    with served(done["results"]) as (address, process):
        (socket,) = psutil.Process(process.pid).net_connections()
        assert socket.laddr.ip == "127.0.0.1"

        def post(note):
            answer = {"label": "benign", "note": note}
            return httpx.post(f"{address}/view/b/reviews", json=answer, trust_env=False, timeout=60)

        with ThreadPoolExecutor(6) as pool:
            assert {response.status_code for response in pool.map(post, notes)} == {200}
    saved = (done["results"] / "reviews.csv").read_bytes()
    rows = read_csv(done["results"] / "reviews.csv")
    assert sorted(row["note"] for row in rows) == sorted(f"'{note}" for note in notes)
    row = run(**done, min_fraction=0.01)["b"]
    assert (row["category"], row["review"], row["truth"]) == ("normal", "benign", "benign")
    assert (done["results"] / "reviews.csv").read_bytes() == saved


def _box(page, chosen):
    """Where on the map's screenshot some pixels are, once everything is drawn."""
    page.wait_for_function("() => Object.values(map._layers).every((l) => !l.isLoading?.())")
    page.wait_for_timeout(350)
    image = Image.open(io.BytesIO(page.locator("#map").screenshot())).convert("RGB")
    mask = chosen(np.asarray(image, int))[:-40, 60:]  # Without the controls.
    # Through the middle, since stray pixels lie anywhere.
    rows, columns = (np.flatnonzero(n > 0.3 * n.max()) for n in (mask.sum(1), mask.sum(0)))
    return np.array([columns[0], rows[0], columns[-1], rows[-1]])


@needs_chromium
def test_the_overlay_lies_on_its_tissue_at_every_zoom(done):
    with served(done["results"]) as (address, _), browser_page(address) as page:
        page.goto(f"{address}/view/a.html")
        page.add_style_tag(content=".leaflet-overlay-pane { display: none }")
        corner = [OFFSET[0] + 4 * TILE, OFFSET[1] + 2 * TILE]
        for zoom in (-3, -2, -1, 0, 1):
            page.evaluate(f"() => void map.setView(toMap({corner}), {zoom}, {{animate: false}})")
            page.get_by_label("Overlay opacity").fill("1")
            overlay = _box(page, lambda rgb: (rgb[..., 2] < 60) & (rgb[..., 0] > 180))
            page.get_by_label("Overlay opacity").fill("0")
            nuclei = _box(page, lambda rgb: rgb[..., 0] < 150)
            at = page.evaluate(f"map.latLngToContainerPoint(toMap({corner}))")
            assert overlay[:2] == pytest.approx([at["x"] - 60, at["y"]], abs=2)
            assert overlay == pytest.approx(nuclei, abs=2 + 10 * 2**zoom)
            number, unit = page.locator(".scale").inner_text().split()
            width_um = page.locator(".scale").bounding_box()["width"] * MPP / 2**zoom
            assert float(number) * {"µm": 1, "mm": 1000}[unit] == pytest.approx(width_um, rel=0.02)


@needs_chromium
@pytest.mark.parametrize("width", [768, 1280])
def test_a_correction_changes_the_validation_and_trains_a_model(done, tiny, width):
    results = done["results"]
    with served(results) as (address, _), browser_page(address, width=width) as page:
        page.goto(f"{address}/index.html")
        expect(page.locator("#headline")).to_contain_text("0 false alarms")
        page.get_by_role("link", name="a", exact=True).click()
        page.get_by_role("button", name="benign", exact=True).click()
        expect(page.get_by_role("status")).to_have_text("Saved as benign.")
        page.keyboard.press("f")
        page.get_by_label("Note").fill("<b>adenosis</b>")
        page.get_by_role("button", name="benign", exact=True).click()
        expect(page.locator("#said")).to_contain_text("<b>adenosis</b>")
        expect(page.locator("#places")).to_contain_text("Focus 1 ✓ benign")
        page.keyboard.press("n")
        expect(page.locator("h1")).to_have_text("b")
        expect(page.locator("#places")).to_have_text("The whole slide")
        page.locator("#map").click(button="right")
        page.get_by_role("button", name="normal", exact=True).click()
        expect(page.get_by_role("status")).to_have_text("Saved as normal.")
        page.get_by_role("link", name="All slides").click()
        expect(page.locator("#headline")).to_contain_text("1 false alarm.")
        expect(page.get_by_role("button", name="reviewed 2")).to_be_visible()
    assert [row["focus"] for row in read_csv(results / "reviews.csv")] == ["", "1", "added"]
    assert cohort(results)["a"]["review"] == "benign"
    if width == 1280:
        model = train(options_of(**tiny, slides=results / "reviews.csv", results=results, steps=60))
        (correction,) = read_description(model).tasks["category"].training["corrections"]
        assert correction["sources"][0]["images"] == 4 + 1
        before, after = cohort(results)["a"], run(**done | {"model": model})["a"]
        assert (after["area_invasive_mm2"], after["area_benign_mm2"]) == (
            "0",
            before["area_invasive_mm2"],
        )
