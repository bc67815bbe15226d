"""Reviewing a cohort in a real browser, from the first slide to the final table."""

import json
import re

import pytest
from browser import browser_page, needs_chromium, served
from playwright.sync_api import expect
from support import cohort, read_csv, run
from synthetic import write_slide

pytestmark = needs_chromium
LOCAL = "http://127.0.0.1"


@pytest.fixture
def done(job):
    """With no call on any slide that has a focus."""
    for seed, name in enumerate(("ductal", "mimic", "mixed")):
        write_slide(job["slides"] / f"{name}.svs", "XXnnnn", "XXnnnX", seed=seed)
    for seed, name in enumerate(("missed", "clear")):
        write_slide(job["slides"] / f"{name}.svs", "nnn", "nnn", "nnn", seed=seed)
    (job["slides"] / "bad.svs").write_text("not a slide")
    patients = {"ductal": 1, "mimic": 2, "mixed": 3, "missed": 4, "clear": 2, "bad": 5}
    rows = [f"{name}.svs,P{patient}" for name, patient in patients.items()]
    job |= {"slides": job["slides"] / "sheet.csv", "min_area_mm2": 5}
    job["slides"].write_text("\n".join(["path,patient", *rows]))
    run(**job)
    return job


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        page.evaluate("sending")


def go_on(page):
    with page.expect_navigation():
        page.keyboard.press("n")
    return page.locator("h1").inner_text()


def everything(results):
    tables = ("cohort.csv", "patients.csv", "foci.csv", "summary.csv")
    return {name: read_csv(results / name) for name in tables} | {
        path.stem: json.loads(path.read_text()) for path in results.glob("qupath/*")
    }


def test_a_cohort_is_reviewed_across_a_restart_and_every_file_agrees(done):
    results, before = done["results"], cohort(done["results"])
    keys = {"ductal": "fcfc", "mimic": "f1f2", "mixed": "f3f1", "bad": "0"}
    order = sorted(keys, key=lambda name: -float(before[name]["tumour_score"] or 0))
    for half, left in ((order[:2], 4), (order[2:], 2)):
        with served(results) as (address, _), browser_page(LOCAL) as page:
            page.goto(f"{address}/index.html")
            expect(page.locator("#progress")).to_contain_text(f"{left} left to review")
            page.get_by_role("link", name="Go through those left").click()
            expect(page.locator("h1")).to_have_text(half[0])
            page.wait_for_load_state()
            press(page, *keys[half[0]])
            assert go_on(page) == half[1]
            press(page, *keys[half[1]])
            expect(page.locator("#queue")).to_have_text(f"{left - 2} left to review")
            if left == 2:
                page.goto(f"{address}/view/missed.html")
                page.locator("#map").click(button="right")
                page.get_by_role("button", name="invasive", exact=True).click()
                expect(page.locator("#final")).to_contain_text("Final: invasive, by the reviewer")
                page.reload()
                expect(page.locator("#map path.confirmed")).to_have_count(1)
                page.get_by_role("link", name="All slides").click()
                expect(page.locator("#progress")).to_contain_text("0 left to review")
    files = everything(results)

    areas = {(f["slide"], f["focus"]): float(f["area_mm2"]) for f in files["foci.csv"]}
    expected = {
        "ductal": ("invasive", "reviewer", areas["ductal", "1"] + areas["ductal", "2"]),
        "mimic": ("benign", "reviewer", 0),
        "mixed": ("in_situ", "reviewer", areas["mixed", "1"]),
        "missed": ("invasive", "reviewer", areas["missed", "1"]),
        "clear": ("normal", "model", 0),
        "bad": ("not_assessable", "reviewer", -1),
    }

    def check(row, name):
        area = -1 if row["final_tumour_mm2"] in ("", None) else float(row["final_tumour_mm2"])
        found = row["final_category"], row["decided_by"], area
        assert found == pytest.approx(expected[name], abs=2e-4)

    for row in (*files["cohort.csv"], *files["summary.csv"]):
        check(row, row["slide"])
        check(files[row["slide"]], row["slide"])
        assert (row["status"], row["category"]) == tuple(
            before[row["slide"]][c] for c in ("status", "category")
        )
    for row, name in zip(
        files["patients.csv"], ("ductal", "mimic", "mixed", "missed", "bad"), strict=True
    ):
        check(row, name)
    said = {(f["slide"], f["focus"]): f["review"] for f in files["foci.csv"]}
    assert [said[key] for key in sorted(said)] == [
        *("invasive", "invasive", "normal", "benign", "invasive", "in_situ", "normal")
    ]
    for (slide, number), review in said.items():
        focus = files[slide]["features"][int(number) - 1]["properties"]
        assert focus["metadata"]["review"] == review
        assert (focus["classification"]["name"] == "focus") == (review in ("in_situ", "invasive"))
    assert len(files["summary.csv"][0]) <= 12
    assert "Reviews decided 5 slide(s)" in " ".join((results / "methods.txt").read_text().split())

    for folder in ("reports", "qupath"):
        for path in (results / folder).iterdir():
            path.unlink()
    run(**done)
    assert everything(results) == files


def test_a_note_is_never_lost_or_moved_and_no_button_moves(done):
    def notes():
        return [(row["focus"], row["label"], row["note"]) for row in read_csv(reviews)]

    def buttons():
        return [each.bounding_box() for each in page.locator("#labels button, #next, #note").all()]

    reviews = done["results"] / "reviews.csv"
    with (
        served(done["results"]) as (address, process),
        browser_page(LOCAL, expected="ERR_CONNECTION_REFUSED") as page,
    ):
        page.goto(f"{address}/view/ductal.html")
        note, first = page.get_by_label("Note", exact=True), buttons()
        press(page, "f", "4", "t")
        page.keyboard.type("after the answer")
        page.get_by_role("button", name="Focus 2").click()
        expect(note).to_have_value("")
        note.fill("before it")
        page.get_by_role("button", name="benign", exact=True).dblclick()
        expect(page.get_by_role("status")).to_have_text("Saved as benign.")
        for state in ("confirmed", "dismissed"):
            expect(page.locator(f"#map path.{state}")).to_have_count(1)
        assert buttons() == first
        page.get_by_role("button", name="Withdraw").click()
        expect(page.locator("#map path.open")).to_have_count(1)
        page.get_by_role("button", name="The whole slide").click()
        note.fill("and no answer")
        page.get_by_role("link", name="left to review").click()
        expect(page.locator("h1")).not_to_have_text("ductal")
        page.wait_for_load_state()
        assert buttons() == first
        assert notes() == [
            ("1", "invasive", ""),
            ("1", "invasive", "after the answer"),
            ("2", "benign", "before it"),
            ("2", "no_answer", "before it"),
            ("", "no_answer", "and no answer"),
        ]
        page.goto(f"{address}/view/ductal.html")
        press(page, "f")
        expect(note).to_have_value("after the answer")

        process.kill()
        process.wait()
        note.fill("too late")
        page.get_by_role("button", name="benign", exact=True).click()
        expect(page.get_by_role("status")).to_have_text(
            re.compile("Not saved. The viewer is not running")
        )
        press(page, "f", "d")
        expect(note).to_have_value("too late")
        expect(page.get_by_role("button", name="invasive", exact=True)).to_have_attribute(
            "aria-pressed", "true"
        )
