"""What reviews come to: whose they are, and what they decide."""

import json
import shutil

import pytest
from support import cohort, read_csv, run, settings_of, started
from synthetic import TILE, write_slide

from pachi._plumbing.csv_files import write_csv
from pachi.aggregate.decision import Answers, decide_patient, decide_slide
from pachi.datasets.bach import BACH_CLASSES
from pachi.datasets.corrections import reviewed_slides
from pachi.datasets.reviews import COLUMNS, read_reviews
from pachi.errors import InputError
from pachi.pipeline.status import describe
from pachi.pipeline.view import ServedCohort

TUMOUR, UNFIT = BACH_CLASSES[2:], "not_assessable"


@pytest.mark.parametrize(
    ("called", "slide", "foci", "added", "expected"),
    [
        ("normal", "", [""], [], ("normal", "model", 0)),
        ("invasive", "", ["", ""], [], ("invasive", "model", 2)),
        ("", "", ["", ""], [], ("", "", None)),
        ("", "benign", ["", ""], [], ("benign", "reviewer", 0)),
        ("", "", ["normal", ""], [], ("", "", None)),
        ("", "", ["normal", "benign"], [], ("benign", "reviewer", 0)),
        ("", "", ["in_situ", ""], [], ("", "", None)),
        ("", "", ["in_situ", "normal"], [], ("in_situ", "reviewer", 2)),
        ("", "", ["", "invasive"], [], ("invasive", "reviewer", 2)),
        ("", "", ["normal", UNFIT], [], (UNFIT, "reviewer", None)),
        ("", "", [], ["normal"], ("", "", None)),
        ("", UNFIT, [""], [], (UNFIT, "reviewer", None)),
        ("", UNFIT, ["in_situ"], [], ("in_situ", "reviewer", 2)),
        ("invasive", "", ["normal"], [], ("normal", "reviewer", 0)),
        ("invasive", "", ["normal", ""], [], ("", "", None)),
        ("invasive", "", ["in_situ", ""], [], ("", "", None)),
        ("invasive", "", ["", "normal"], [], ("invasive", "model", 2)),
        ("benign", "", ["normal"], [], ("benign", "reviewer", 0)),
        ("normal", "", [""], ["in_situ"], ("in_situ", "reviewer", 2)),
        ("normal", "normal", [], ["invasive"], ("invasive", "reviewer", 2)),
    ],
)
def test_what_answers_decide_of_a_slide(called, slide, foci, added, expected):
    found = decide_slide(called, Answers(slide, foci, added), BACH_CLASSES, TUMOUR, 2)
    assert (found.category, found.by, found.tumour_mm2) == expected


@pytest.mark.parametrize(
    ("slides", "expected"),
    [
        ("normal/model/0 benign/model/0", ("benign", "model", 0)),
        ("normal/model/0 invasive/reviewer/1 in_situ/model/2", ("invasive", "reviewer", 3)),
        ("normal/model/0 //", ("", "", None)),
        ("in_situ/reviewer/1 //", ("", "", None)),
        ("invasive/model/1 //", ("invasive", "model", 1)),
        ("invasive/model/1 invasive/reviewer/", ("invasive", "reviewer", None)),
        (f"normal/model/0 {UNFIT}/reviewer/", ("normal", "reviewer", 0)),
        (f"{UNFIT}/reviewer/", (UNFIT, "reviewer", None)),
    ],
)
def test_what_slides_decide_of_a_patient(slides, expected):
    rows = [
        {"final_category": final, "decided_by": by, "final_tumour_mm2": int(mm2) if mm2 else None}
        | {"status": "ok"}
        for final, by, mm2 in (slide.split("/") for slide in slides.split())
    ]
    found = decide_patient(rows, BACH_CLASSES, TUMOUR, "")
    assert (found.category, found.by, found.tumour_mm2) == expected


def say(job, slide, label, focus=0, **more):
    """As the viewer would. ``focus`` is a number, or a tile's column and row for an added one."""
    served = ServedCohort(settings_of(**job).layout)
    case, answer = served.case(slide), {"label": label, **more}
    if isinstance(focus, tuple):
        answer |= {"focus": "added", "x": int(focus[0] * TILE), "y": int(focus[1] * TILE)}
    elif focus:
        place = case.summary(served.reviews(slide)).places[focus - 1]
        answer |= {"focus": focus if place.focus else "added", "x": place.x, "y": place.y}
    served.answer(case, answer)
    assert served.refresh() == ""
    return cohort(job["results"])


def final(row):
    return row["final_category"], row["decided_by"]


@pytest.fixture
def done(job):
    write_slide(job["slides"] / "a.svs", "XXnnnn", "XXnnnX")
    write_slide(job["slides"] / "b.svs")
    run(**job)
    return job


def in_first_format(path, separator=","):
    rows = [COLUMNS[:-1], *(list(row.values())[:-1] for row in read_csv(path))]
    path.write_text("".join(separator.join(f'"{c}"' for c in row) + "\n" for row in rows))


@pytest.mark.parametrize("is_old", [False, True])
def test_a_review_follows_its_scan_and_not_its_name(done, caplog, is_old):
    slides, reviews = done["slides"], done["results"] / "reviews.csv"
    say(done, "b", "normal")
    if is_old:
        in_first_format(reviews)
    saved = reviews.read_bytes()
    (slides / "b.svs").rename(slides / "c.svs")
    write_slide(slides / "b.svs", "XXX", "XXX", seed=5)
    for _ in range(2):
        rows = run(**done)
        assert [final(rows[name]) for name in "bc"] == [
            ("invasive", "model"),
            ("normal", "reviewer"),
        ]
    assert [slide.path for slide in reviewed_slides(reviews)] == [str(slides / "c.svs")]

    (slides / "c.svs").unlink()
    assert final(run(**done)["b"]) == ("invasive", "model")
    assert "The review of b is not used: it is of another scan" in caplog.text
    assert reviewed_slides(reviews) == []
    assert reviews.read_bytes() == saved


def test_an_earlier_review_never_passes_to_a_scan_that_replaced_its_own(done):
    say(done, "b", "benign")
    in_first_format(done["results"] / "reviews.csv")
    write_slide(done["slides"] / "b.svs", "XXX", "XXX", seed=5)
    assert [final(run(**done)["b"]) for _ in range(2)] == [("invasive", "model")] * 2


@pytest.mark.parametrize("separator", [",", ";"])
def test_answers_are_added_to_an_earlier_file_in_its_own_form(done, separator):
    say(done, "b", "benign")
    in_first_format(path := done["results"] / "reviews.csv", separator)
    saved = path.read_bytes()
    rows = say(done, "a", "in_situ", note="a; b, c")
    assert [final(row) for row in rows.values()] == [
        ("in_situ", "reviewer"),
        ("benign", "reviewer"),
    ]
    assert path.read_bytes().startswith(saved)
    assert [(r.note, r.scan) for r in read_reviews(path)] == [
        ("", rows["b"]["scan"]),
        ("a; b, c", rows["a"]["scan"]),
    ]


def test_reviews_that_can_no_longer_be_read_stop_the_run(done):
    say(done, "b", "benign")
    path = done["results"] / "reviews.csv"
    path.write_text(path.read_text(), "utf-16")
    with pytest.raises(InputError, match="no longer holds reviews"):
        started(**done)


def test_copies_of_a_scan_keep_their_own_reviews_and_a_broken_link_loses_none(done, tmp_path):
    kept = shutil.copy(done["slides"] / "b.svs", tmp_path / "kept.svs")
    (done["slides"] / "twin.svs").symlink_to(kept)
    run(**done)
    say(done, "twin", "benign")
    kept.unlink()
    for _ in range(2):
        rows = run(**done)
        assert (rows["twin"]["status"], final(rows["twin"])) == ("failed", ("benign", "reviewer"))
        assert final(rows["b"]) == ("normal", "model")


def test_a_dismissed_focus_no_longer_counts_and_an_added_one_does(done):
    before = cohort(done["results"])["a"]
    large, small = (float(row["area_mm2"]) for row in read_csv(done["results"] / "foci.csv"))
    assert float(before["final_tumour_mm2"]) == pytest.approx(large + small, abs=2e-4)
    areas = (float(before[f"area_{name}_mm2"]) for name in TUMOUR)
    assert sum(areas) == pytest.approx(large + small, abs=2e-4)

    assert float(say(done, "a", "normal", 2)["a"]["final_tumour_mm2"]) == large
    row = say(done, "a", "in_situ", (0.5, 0.5), note="faint")["a"]  # Where pachi saw only glass.
    assert float(row["final_tumour_mm2"]) == pytest.approx(large + small, rel=0.02)
    foci = read_csv(done["results"] / "foci.csv")
    assert [(f["focus"], f["review"], f["review_note"], f["found_by"]) for f in foci] == [
        ("1", "", "", "model"),
        ("2", "normal", "", "model"),
        ("3", "in_situ", "faint", "reviewer"),
    ]
    features = json.loads((done["results"] / "qupath/a.geojson").read_text())["features"]
    classes = [feature["properties"]["classification"]["name"] for feature in features[:3]]
    assert classes == ["focus", "dismissed", "focus"]
    ours = ("review", "truth", "final_", "decided_by", "trained_on")
    assert {k: v for k, v in row.items() if not k.startswith(ours)}.items() <= before.items()
    assert "2 done, 0 waiting" in describe(settings_of(**done).layout)
    assert not started(**done).batches

    say(done, "a", "no_answer", 3)
    assert say(done, "a", "no_answer", 2)["a"] == before
    assert reviewed_slides(done["results"] / "reviews.csv") == []


@pytest.mark.parametrize("first", [1, 2])
def test_foci_that_a_threshold_joins_keep_their_own_answers(done, first):
    answers = {1: "invasive", 2: "normal"}
    for focus in (first, 3 - first):
        before = say(done, "a", answers[focus], focus, note=answers[focus])["a"]
    row = run(**done, focus_confidence=0)["a"]
    (focus,) = (f for f in read_csv(done["results"] / "foci.csv") if f["slide"] == "a")
    assert (focus["review"], focus["review_note"], row["final_category"]) == ("invasive",) * 3
    assert float(row["final_tumour_mm2"]) < float(row["tumour_mm2"])

    row = run(**done, focus_confidence=1)["a"]  # The model then has no focus at all.
    assert (row["foci"], *final(row)) == ("0", "invasive", "reviewer")
    assert row["final_tumour_mm2"] == before["final_tumour_mm2"]


def test_a_dismissed_focus_does_not_dismiss_a_larger_one_that_takes_it_in(done):
    say(done, "a", "normal", 2, note="a fold")
    assert final(run(**done, focus_confidence=0)["a"]) == ("invasive", "model")
    assert {(f["review"], f["review_note"]) for f in read_csv(done["results"] / "foci.csv")} == {
        ("", "")
    }


def test_a_row_typed_by_hand_needs_no_outline_and_may_use_a_usual_name(done):
    foci = read_csv(done["results"] / "foci.csv")
    rows = [focus | {"label": "DCIS"} for focus in foci]
    write_csv(done["results"] / "reviews.csv", rows, COLUMNS)
    row = run(**done)["a"]
    assert (*final(row), row["final_tumour_mm2"]) == ("in_situ", "reviewer", row["tumour_mm2"])
