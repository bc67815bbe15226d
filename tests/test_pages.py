"""The pages, driven in a real browser from disk."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support import read_csv, run
from synthetic import write_slide

NASTY = "<script>alert(1)</script>"
CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


@pytest.fixture(scope="module")
def results(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("pages")
    write_slide(folder / "x.svs", "nnnXX", "nnnXX")
    write_slide(folder / "n.svs")
    write_slide(folder / "speck.svs", "X")
    (folder / "bad.svs").write_text("not a slide")
    rows = [
        f"x.svs,{NASTY},Ductal carcinoma",
        "n.svs,s10,normal",
        "n.svs,s9,invasive",
        "speck.svs,speck,invasive",
        "bad.svs,bad,?",
    ]
    (folder / "sheet.csv").write_text("\n".join(["path,slide,label", *rows]))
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


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")
def test_sorting_filtering_and_opening_a_slide(results):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        trouble, requests = [], []
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: trouble.append(dialog.message))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((results / "index.html").as_uri())
        names = page.locator("#slides tbody td:first-child")

        page.get_by_role("button", name="slide").click()
        expect(names).to_have_text([NASTY, "bad", "s9", "s10", "speck"])
        for _ in range(2):
            page.get_by_role("button", name="tiles").click()
        expect(names.first).to_have_text(NASTY)
        page.get_by_role("button", name="failed 1").click()
        expect(names).to_have_text(["bad"])
        names.get_by_role("link").click()
        expect(page.locator("main")).to_contain_text("is not a slide in any known format")
        page.get_by_role("link", name="All slides").click()
        page.get_by_label("Filter by any text").fill("DUCTAL")
        expect(names).to_have_text([NASTY])

        names.get_by_role("link").click()
        expect(page.locator("h1")).to_have_text(NASTY)
        expect(page.locator(".call")).to_have_text("invasive")
        expect(page.locator("main")).to_contain_text("For research, not diagnosis")
        page.get_by_label("Heatmap opacity").fill("0.2")
        expect(page.locator("#classes")).to_have_css("opacity", "0.2")
        page.get_by_label("Excluded areas", exact=True).first.uncheck()
        expect(page.locator("#excluded")).to_be_hidden()
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert trouble == []
    pages = "".join(path.read_text() for path in (results / "pages").iterdir())
    assert "x.svs" not in pages  # File names often hold patients' names.
    assert "likeliest" not in pages
    assert all(url.startswith(("file:", "data:")) for url in requests)
