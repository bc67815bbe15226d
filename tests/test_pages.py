"""The pages, driven in a real browser from disk."""

import pytest
from browser import browser_page, needs_chromium
from playwright.sync_api import expect
from support import cohort, read_csv, run
from synthetic import write_slide

NASTY = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def results(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("pages")
    write_slide(folder / "Jane-Roe.svs", "nnnXX", "nnnXX", "snnnn")
    write_slide(folder / "n.svs")
    write_slide(folder / "speck.svs", "X")
    (folder / "John-Doe.svs").write_text("not a slide")
    rows = [
        f"Jane-Roe.svs,{NASTY},Ductal carcinoma,P2,north",
        "n.svs,s10,normal,P20,south",
        "n.svs,s9,invasive,P2,south",
        "speck.svs,speck,invasive,NA,south",
        "John-Doe.svs,bad,?,NA,south",
    ]
    (folder / "sheet.csv").write_text("\n".join(["path,slide,label,patient,site", *rows]))
    run(**tiny, slides=folder / "sheet.csv", results=folder / "results")
    return folder / "results"


def test_labels_give_a_confusion_matrix_in_which_no_call_is_a_miss(results):
    confusion = {
        row.pop("label"): list(row.values())
        for row in read_csv(results / "validation/confusion.csv")
    }
    assert (confusion["normal"], confusion["invasive"]) == (list("10000"), list("10011"))
    metrics = {
        row["metric"]: float(row["value"]) for row in read_csv(results / "validation/metrics.csv")
    }
    assert metrics["balanced_accuracy"] == pytest.approx((1 + 1 / 3) / 2)


def test_no_page_holds_a_file_name_or_a_guess_at_a_subtype(results):
    pages = [*(results / "pages").iterdir(), results / "index.html", results / "cohort.js"]
    text = "".join(path.read_text() for path in pages)
    assert "Jane-Roe" not in text
    assert "John-Doe" not in text
    row = cohort(results)[NASTY]
    assert (row["subtype_top"] in text) == (row["subtype"] == row["subtype_top"])


def test_slides_without_a_patient_are_not_merged_and_can_be_traced(results):
    rows = [(row["patient"], row["deciding_slide"]) for row in read_csv(results / "patients.csv")]
    assert rows == [("P2", NASTY), ("P20", "s10"), ("", "speck"), ("", "bad")]


@needs_chromium
def test_sorting_filtering_and_searching_outlast_back_and_reload(results):
    with browser_page("file:") as page:
        page.goto((results / "index.html").as_uri())
        names = page.locator("#slides tbody td:first-child")
        expect(names.first).to_have_text(NASTY)  # The highest score.
        counts = "1 found, 1 sent for review, 1 missed. Of 1 without: 1 cleared"
        expect(page.locator("#headline")).to_contain_text(counts)

        page.get_by_role("button", name="slide", exact=True).click()
        expect(names).to_have_text([NASTY, "bad", "s9", "s10", "speck"])
        for search, found in (("p2", [NASTY, "s9"]), ("NORTH", [NASTY]), ("DUCT", [NASTY])):
            page.get_by_label("Filter by any text").fill(search)
            expect(names).to_have_text(found)
        page.get_by_label("Filter by any text").fill("")
        page.get_by_role("button", name="disagrees 1").click()
        expect(names).to_have_text(["s9"])
        page.get_by_role("button", name="failed 1").click()
        names.get_by_role("link").click()
        expect(page.locator("main")).to_contain_text("is not a slide in any known format")
        page.go_back()
        expect(names).to_have_text(["bad"])
        page.reload()
        expect(names).to_have_text(["bad"])

        page.get_by_label("Rows").select_option("patients")
        expect(names).to_have_text(["P2", "P20"])


@needs_chromium
def test_a_slides_page_shows_its_patient_its_foci_and_its_neighbours(results):
    with browser_page("file:") as page:
        page.goto((results / "index.html").as_uri() + "#search=P2&sort=slide&way=ascending")
        page.get_by_role("link", name=NASTY).click()
        expect(page.locator("h1")).to_have_text(NASTY)
        expect(page.locator(".call")).to_have_text("invasive")
        expect(page.locator("#about")).to_have_text(
            "Patient P2, 2 slides: invasive. The model: invasive. Label: Ductal carcinoma."
        )
        expect(page.locator("main")).to_contain_text("For research, not diagnosis")
        page.get_by_label("Heatmap opacity").fill("0.2")
        expect(page.locator("#classes")).to_have_css("opacity", "0.2")
        page.get_by_label("Excluded areas", exact=True).first.uncheck()
        expect(page.locator("#excluded")).to_be_hidden()
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")

        page.get_by_label("Show focus 2").click()
        expect(page.locator("#focus-2")).to_be_focused()
        expect(page.locator("#focus-2")).not_to_contain_text("overview")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        assert page.locator("dialog img").bounding_box()["width"] > 600
        page.keyboard.press("Escape")
        saved = {}
        for kind in ("by class", "Every tile", "QuPath"):
            with page.expect_download() as download:
                page.get_by_role("link", name=kind).click()
            saved[download.value.suggested_filename] = download.value.path().read_bytes()
        folders = ("reports", "tiles", "qupath")
        files = [next((results / folder).glob("script-*")).read_bytes() for folder in folders]
        assert list(saved.values()) == files
        for dot in page.locator(".mark.focus").all():
            dot.click(trial=True)  # Nothing lies over it.
        first = next(row for row in read_csv(results / "foci.csv") if row["slide"] == NASTY)
        for caption in ("#focus-1", "#tile-a"):  # They are one tile.
            expect(page.locator(caption)).to_contain_text(f"at x {first['x']}, y {first['y']}")

        page.get_by_role("link", name="Next").click()
        expect(page.locator("h1")).to_have_text("s9")
        expect(page.get_by_role("link", name="Next")).to_have_count(0)
        page.get_by_role("link", name="All slides").click()
        expect(page.get_by_label("Filter by any text")).to_have_value("P2")


@needs_chromium
@pytest.mark.parametrize("width", [768, 1280])
def test_the_reason_is_on_the_screen_and_rows_are_low(results, width):
    with browser_page("file:", width=width) as page:
        page.goto((results / "index.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        for row in page.locator("#slides tbody tr").all():
            assert row.bounding_box()["height"] < 130
        expect(page.locator("td.reason", has_text="Too little tissue")).to_be_visible()
