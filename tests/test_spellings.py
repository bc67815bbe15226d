"""One patient, one class and one review stay one, however a spreadsheet has spelt them."""

import logging

import pytest
from support import settings_of

from pachi.datasets.discovery import find_slides
from pachi.datasets.patches import read_patches
from pachi.datasets.reviews import COLUMNS, add_review, read_reviews
from pachi.errors import InputError
from pachi.evaluation.folds import group_images
from pachi.pipeline.dataset_job import DatasetJob
from pachi.pipeline.planner import Planner

REVIEW = "2025-01-01,ann,007,P1,{focus},5,6,invasive,benign,a note,/a.svs,{mpp},POLYGON EMPTY,s1"


@pytest.fixture(autouse=True)
def heard(monkeypatch):
    monkeypatch.setattr(logging.getLogger("pachi"), "propagate", True)


def sheet_of(folder, header, rows):
    for number in range(len(rows)):
        (folder / f"{number}.png").write_text(str(number))
    lines = [f"path;{header}", *(f"{number}.png;{row}" for number, row in enumerate(rows))]
    (folder / "sheet.csv").write_text("\n".join(lines) + "\n")
    return folder / "sheet.csv"


def test_patients_who_may_be_one_share_a_fold(tmp_path, caplog):
    same = [["7", "7.0", "7,0", "007"], ["P-01", "p1", "P 1"], ["1-11"], ["11-1"], ["7.5"], ["70"]]
    sheet = sheet_of(tmp_path, "patient", [name for names in same for name in names])
    patches = read_patches(sheet)
    groups = group_images(patches, [str(patch.path) for patch in patches])
    assert groups.tolist() == [number for number, names in enumerate(same) for _ in names]
    assert [slide.patient for slide in find_slides(sheet)][:4] == ["7", "7", "7", "007"]
    assert "the patients 7 and 007 may be one person" in caplog.text


def test_a_patch_sheets_numbers_are_the_classes_that_they_stand_for(tmp_path):
    patches = read_patches(sheet_of(tmp_path, "label", ["0.0", "0", "1", "1,0", "-1", "-1.0"]))
    assert [patch.label for patch in patches] == ["0", "0", "1", "1", "-1", "-1"]


@pytest.mark.parametrize("way", ["patches", "slides", "target"])
def test_training_refuses_one_file_with_two_labels_and_warns_without_patients(
    tmp_path, caplog, way
):
    sheet = sheet_of(tmp_path, "slide;label;who", [f"s{n};{n % 2};P{n}" for n in range(6)])
    config = {"slides": sheet, "target": "label"} if way == "target" else {way: sheet}
    DatasetJob("train", settings_of(**config, columns="patient:who")).check_data()
    assert not caplog.text
    (job := DatasetJob("train", settings_of(**config))).check_data()
    assert "6 of 6" in caplog.text and "columns=patient:COLUMN" in caplog.text
    (tmp_path / "link.png").symlink_to(tmp_path / "0.png")
    sheet.write_text(sheet.read_text() + "link.png;again;1;P9\n")
    with pytest.raises(InputError, match=r"link\.png is labelled both 0 and 1"):
        job.check_data()


@pytest.mark.parametrize(
    ("above", "spell", "cells"),
    [
        ("", str.upper, {"focus": "2", "mpp": "0.25"}),
        ("sep=,\nReviews of May\n\n", str.title, {"focus": "2.0", "mpp": '"0,25"'}),
    ],
)
def test_reviews_read_the_same_however_they_were_saved(tmp_path, above, spell, cells):
    path = tmp_path / "reviews.csv"
    path.write_text(f"{above}{spell(','.join(COLUMNS))}\n{REVIEW.format(**cells)}\n")
    (review,) = read_reviews(path)
    assert ",".join(vars(review).values()) == REVIEW.format(focus="2", mpp="0.25")
    add_review(path, review)
    assert read_reviews(path) == [review, review]


def test_a_row_that_is_no_review_is_refused_and_a_respelt_slide_pointed_out(tmp_path, caplog):
    (path := tmp_path / "results/reviews.csv").parent.mkdir()
    row = REVIEW.format(focus="", mpp="").replace("007", "7")
    path.write_text(f"{','.join(COLUMNS)}\n{row}\n")
    (slide := tmp_path / "007.svs").touch()
    Planner(settings_of(slides=slide, results=path.parent))
    assert "The review of 7 is not used" in caplog.text
    path.write_text(path.read_text() + "Total,,,,first\n")
    with pytest.raises(InputError, match=r"(?s)row 3: slide is empty.*focus 'first'"):
        read_reviews(path)
