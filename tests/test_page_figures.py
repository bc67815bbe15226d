"""Every number on the pages against the CSVs, on a cohort with a little of everything."""

import re
from collections import Counter

import pytest
from browser import browser_page, needs_chromium
from playwright.sync_api import expect
from support import cohort, read_csv, run
from synthetic import write_slide

from pachi._plumbing.csv_files import write_csv
from pachi.datasets.reviews import COLUMNS

pytestmark = needs_chromium
SLIDES = 208
# By patient, in turn: each slide's file and label.
PATIENTS = [
    [("x", "DCIS"), ("n", "normal")],  # Called invasive.
    [("n", "normal"), ("bad", "IDC")],  # Partial.
    [("s", "DCIS"), ("speck", "")],
    [("n", ""), ("bad", "")],
    [("n", "fibroadenoma"), ("bad", "normal")],
    *[[("bad", ""), ("bad", "")]] * 3,
]


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("figures")
    for name, rows in {"x": "XXn XXn", "s": "ss ss", "n": "nn nn", "speck": "X"}.items():
        write_slide(folder / f"{name}.svs", *rows.split())
    (folder / "bad.svs").write_text("not a slide")
    rows = [
        {
            "path": f"{file}.svs",
            "slide": f"Case {2 * n + own + 1}",
            "patient": f"P{n}",
            "label": label,
        }
        for n in range(SLIDES // 2)
        for own, (file, label) in enumerate(PATIENTS[n % len(PATIENTS)])
    ]
    write_csv(folder / "sheet.csv", rows)
    said = {2: "invasive", 4: "not_assessable", 6: "normal", 17: "benign"}
    reviews = [{"slide": f"Case {n}", "label": label, "time": n} for n, label in said.items()]
    write_csv(folder / "results/reviews.csv", reviews, COLUMNS)
    run(**(job := tiny | {"slides": folder / "sheet.csv", "results": folder / "results"}))
    return job


@pytest.fixture
def page(job):
    with browser_page("file:", width=1400) as page:
        page.goto((job["results"] / "index.html").as_uri())
        yield page


def cells(page, table):
    script = "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    return page.locator(table).locator("tr").evaluate_all(script)


def numbers(text):
    return [float(number) for number in re.findall(r"(?<![\w.])\d+(?:\.\d+)?", text)]


def shown(cell):
    """A cell of a CSV, as a page may round it."""
    return pytest.approx(float(cell), abs=0.00501)


@pytest.mark.parametrize("table", ["slides", "patients"])
def test_the_lists_and_their_filters(page, job, table):
    rows = read_csv(job["results"] / ("cohort.csv" if table == "slides" else "patients.csv"))
    page.get_by_label("Rows").select_option(table)
    if table == "slides":
        expect(page.locator("#count")).to_have_text(f"200 of {SLIDES} shown")
        page.get_by_role("button", name="Show more").click()
    columns = page.locator("#slides th button").evaluate_all(
        "(all) => all.map((b) => b.id.slice(5))"
    )
    listed = {own[0]: dict(zip(columns, own, strict=True)) for own in cells(page, "#slides")[1:]}
    assert len(listed) == len(rows)
    for row in rows:
        call = f"{row['category'] or row['status']}{', partial' * (row['status'] == 'partial')}"
        row |= {"call": call, "likeliest": "" if row["category"] else row["predicted"]}
        for column, text in listed[row[table[:-1]]].items():
            if re.fullmatch(r"[\d.]+", row[column]):
                assert float(text or 0) == shown(row[column])
            else:
                empty = "open" if column == "final_category" else ""
                assert text.replace("_", " ") == (row[column].replace("_", " ") or empty)

    classes = ["normal", "benign", "in_situ", "invasive"]
    judged = [r for r in rows if r["status"] == "ok" or r["category"] in classes[2:]]
    counts = Counter(
        [mark for row in rows for mark in (row["status"], row["final_category"], "all")]
        + [{"": "open", "reviewer": "reviewed"}.get(row["decided_by"]) for row in rows]
        + ["disagrees" for row in judged if row["truth"] not in ("", row["category"])]
    )
    expected = {f"{m.replace('_', ' ')} {n}" for m, n in counts.items() if m and m != "ok"}
    assert set(page.locator("#marks button").all_inner_texts()) == expected
    assert (
        counts["disagrees"]
        and counts["reviewed"]
        and counts["failed" if table == "slides" else "partial"]
    )


def test_the_headline_and_the_validation(page, job):
    rows, folder = list(cohort(job["results"]).values()), job["results"] / "validation"
    by = Counter(row["decided_by"] for row in rows)
    assert numbers(page.locator("h1").inner_text()) == [SLIDES]
    assert numbers(page.locator("#progress").inner_text()) == [by[""], by["model"], by["reviewer"]]
    slides, patients = counts = read_csv(folder / "counts.csv")
    names = ["tumour", "found", "found_as_other_class", "tumour_for_review", "missed", "clear"]
    names += ["cleared", "cleared_as_other_class", "clear_for_review", "false_alarm"]
    assert numbers(page.locator("#headline").inner_text()) == [int(slides[n]) for n in names]
    assert int(slides["found_as_other_class"]) == sum(
        (row["truth"], row["category"]) == ("in_situ", "invasive") for row in rows
    )
    assert (patients["missed"], slides["missed"]) == ("0", "1")  # A partial patient is not missed.

    table, classes, metrics = (cells(page, f"table >> nth={n}") for n in (1, 2, 3))
    names.remove("cleared_as_other_class")
    assert [row[1:] for row in table[1:]] == [[row[n] for n in names] for row in counts]
    assert [numbers(" ".join(row)) for row in classes[1:]] == [
        [int(row[n]) for n in ("called_rightly", "labelled", "called_rightly", "called", "no_call")]
        for row in read_csv(folder / "classes.csv")
    ]
    figures = {row["metric"]: row for row in read_csv(folder / "metrics.csv")}
    assert [numbers(" ".join(row)) for row in metrics] == [
        [shown(figures[name][part]) for part in ("value", "ci_low", "ci_high")]
        for name in ("accuracy", "balanced_accuracy", "tumour_auc")
    ]
    unscored = sum(bool(row["truth"] and not row["tumour_score"]) for row in rows)
    expect(page.get_by_text(f"{unscored} labelled slides have no score")).to_be_visible()
    first, *others = read_csv(folder / "review_curve.csv")
    assert (first["tumour_score"], first["slides_reviewed"]) == ("", str(unscored))
    assert {row["tumour_score"] for row in others} <= {row["tumour_score"] for row in rows}
    drawn = f"tumour or not: AUC {float(figures['tumour_auc']['value']):.2f}"
    assert drawn in (folder / "performance.svg").read_text()


@pytest.mark.parametrize("name", ["Case 1", "Case 2", "Case 5", "Case 17", "Case 19"])
def test_a_slides_page(page, job, name):
    row = cohort(job["results"])[name]
    page.goto((job["results"] / f"pages/{row['id']}.html").as_uri())
    expect(page.locator(".call")).to_have_text(row["final_category"].replace("_", " "))
    area = [shown(row["final_tumour_mm2"])] if float(row["final_tumour_mm2"] or 0) else []
    assert numbers(page.locator("#decided").inner_text()) == area
    for label, percent in cells(page, ".chances"):
        assert numbers(percent)[0] / 100 == shown(row[f"prob_{label.replace(' ', '_')}"])
    key = {label: float(area) for label, area in cells(page, "table:has-text('On the map')")[1:]}
    for label in ("normal", "benign", "in situ", "invasive"):
        assert key[label] == shown(row[f"area_{label.replace(' ', '_')}_mm2"])
    assert key["in situ"] + key["invasive"] == shown(row["tumour_mm2"])
    foci = [f for f in read_csv(job["results"] / "foci.csv") if f["slide"] == name]
    said = [shown(row[column]) for column in ("tumour_score", "foci", "tumour_mm2")]
    said.append(pytest.approx(100 * float(row["tumour_fraction"]), abs=0.501))
    assert numbers(page.get_by_text("Tumour score").inner_text()) == said[: 4 if foci else 1]
    for focus in foci:
        found = numbers(page.locator(f"#focus-{focus['focus']}").inner_text())
        assert found == [shown(focus[n]) for n in ("focus", "score", "diameter_mm", "x", "y")]
    if name == "Case 19":
        partial = "not decided, with 1 open. The model: normal, partial, with no call on 1 of 2."
        expect(page.locator("#about")).to_contain_text(f"Patient P9, 2 slides: {partial}")


def test_a_search_finds_what_was_asked_for(page, job):
    rows, names = cohort(job["results"]).values(), page.locator("#slides tbody td:first-child")
    for search, fits in {
        "Case 1": lambda row: row["slide"] == "Case 1",
        "1": lambda row: row["slide"] == "Case 1",
        "in situ": lambda row: "in_situ" in (row["category"], row["final_category"]),
        "no call": lambda row: row["status"] == "no_call",
        "p2 dcis": lambda row: row["slide"] == "Case 5",
    }.items():
        page.get_by_label("Filter by any text").fill(search)
        assert set(names.all_inner_texts()) == {row["slide"] for row in rows if fits(row)} != set()


def test_the_list_keeps_its_place_and_the_keyboard_its_focus(page):
    page.locator("#sort-slide").press("Enter")
    expect(page.locator("#sort-slide")).to_be_focused()
    page.get_by_role("button", name="Show more").press("Enter")
    expect(page.get_by_role("link", name="Case 201")).to_be_focused()
    for back in (page.go_back, page.get_by_role("link", name="All slides").click):
        page.get_by_role("link", name="Case 205").click()
        expect(page.locator("h1")).to_have_text("Case 205")
        back()
        expect(page.get_by_role("link", name="Case 205")).to_be_focused()
        expect(page.get_by_role("link", name="Case 205")).to_be_in_viewport()
    page.get_by_role("button", name="See the figures").press("Enter")
    expect(page.locator("#validation")).to_be_focused()
    page.get_by_label("Rows").select_option("patients")
    page.get_by_role("link", name="P1", exact=True).click()
    expect(page.locator("#slides tbody td:first-child")).to_have_text(["Case 3", "Case 4"])


def test_a_removed_slides_page_says_so(job, tmp_path):
    for name in "ab":
        write_slide(tmp_path / f"slides/{name}.svs")
    job = job | {"slides": tmp_path / "slides", "results": tmp_path / "results"}
    run(**job)
    (tmp_path / "slides/a.svs").unlink()
    run(**job)
    with browser_page("file:") as page:
        page.goto((tmp_path / "results/pages/a.html").as_uri())
        expect(page.locator("#removed")).to_contain_text("no longer in the cohort")
