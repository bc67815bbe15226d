"""Labels as laboratories write them, and figures that say what happened."""

import pytest
from support import cohort, read_csv, run, started
from synthetic import write_slide

from pachi._plumbing.versions import versions
from pachi.datasets.bach import BACH_CLASSES
from pachi.datasets.diagnoses import resolve_labels
from pachi.datasets.discovery import find_slides
from pachi.errors import InputError
from pachi.evaluation.comparison import compare
from pachi.pipeline.jobs import outcomes

OWN = {name: name for name in BACH_CLASSES}


@pytest.mark.parametrize(
    ("category", "labels"),
    [
        ("normal", ["Normal", "normal breast tissue"]),
        ("benign", ["Fibroadenoma", "UDH", "fibrocystic change", "benign phyllodes tumour"]),
        ("in_situ", ["DCIS", "LCIS", "Ductal carcinoma in situ", "in-situ"]),
        ("invasive", ["IDC", "ILC", "IDC-NST", "Invasive carcinoma of no special type"]),
        ("invasive", ["infiltrating duct carcinoma, NOS", "Mucinous carcinoma"]),
        ("", ["", "NA", "?", "unknown"]),
    ],
)
def test_the_usual_names_of_diagnoses_are_known(category, labels):
    assert set(resolve_labels(labels, OWN, []).values()) == {category}


@pytest.mark.parametrize(
    "label",
    [
        "carcinoma",
        "ADH",
        "non-invasive",
        "no invasive carcinoma",
        "IDC?",
        "DCIS + IDC",
        "not normal",
    ],
)
def test_a_name_that_does_not_settle_the_class_is_the_users_to_map(label):
    with pytest.raises(InputError, match="is none of the model's classes"):
        resolve_labels([label], OWN, [])
    assert resolve_labels([label], OWN, [f"{label.upper()}:DCIS"]) == {label: "in_situ"}


def test_columns_are_recognised_or_named(tmp_path):
    (tmp_path / "a.svs").touch()
    sheet = tmp_path / "sheet.csv"
    sheet.write_text("path,Patient ID,Case No.,Diagnosis,Final Dx\na.svs,P1,C1,IDC,DCIS\n")
    with pytest.raises(InputError, match="Diagnosis and Final Dx could each be the label"):
        find_slides(sheet)
    (slide,) = find_slides(sheet, ["label:final dx"])
    assert (slide.patient, slide.label, slide.extra["Diagnosis"]) == ("P1", "DCIS", "IDC")
    (slide,) = find_slides(sheet, ["label:none", "patient:Case No."])
    assert (slide.patient, slide.label) == ("C1", "")
    with pytest.raises(InputError, match="names 0 of its columns"):
        find_slides(sheet, ["label:Grade"])


def test_cancers_count_under_their_usual_names_and_runs_can_be_compared(job, tmp_path):
    for name, row in (("x", "XXn"), ("s", "ssn"), ("n", "nnn")):
        write_slide(job["slides"] / f"{name}.svs", row, row)
    rows = [
        "x.svs,1,P1,IDC",
        "s.svs,2,P2,DCIS",
        "n.svs,3,P3,ILC",
        "n.svs,4,P1,Normal",
        "n.svs,5,P4,B1",
    ]
    job["slides"] /= "sheet.csv"
    job["slides"].write_text("\n".join(["path,slide,Patient ID,Diagnosis", *rows]))
    with pytest.raises(InputError, match="'B1' is none of the model's classes"):
        started(**job)
    assert not job["results"].exists()

    job["labels"] = "B1:normal"
    run(**job)
    folder = job["results"] / "validation"
    assert [row["truth"] for row in cohort(job["results"]).values()] == [
        "invasive",
        "in_situ",
        "invasive",
        "normal",
        "normal",
    ]
    counted = ("of", "tumour", "found", "missed", "clear", "cleared")
    assert [[row[n] for n in counted] for row in read_csv(folder / "counts.csv")] == [
        ["slides", *"32122"],
        ["patients", *"32111"],
    ]
    assert [row["slide"] for row in read_csv(folder / "disagreements.csv")] == ["3"]
    curve = read_csv(folder / "review_curve.csv")
    assert [(row["slides_reviewed"], row["tumours_missed"]) for row in curve] == [
        ("1", "2"),
        ("2", "1"),
        ("5", "0"),
    ]
    assert "invasive: AUC 0." in (folder / "performance.svg").read_text()
    assert "5 slide(s)" in (job["results"] / "methods.txt").read_text()

    run(**job | {"results": tmp_path / "strict"}, min_area_mm2=5)
    compared = compare(job["results"], tmp_path / "strict")
    assert "5 slides are in both; 3 have the same call" in compared
    (line,) = (line for line in compared.splitlines() if line.startswith("Tumour found"))
    assert line.split()[2:6] == ["0.67", "0.00", "-0.67", "(-1.00"]


def test_the_methods_cite_the_libraries_that_made_the_stores(job, monkeypatch):
    write_slide(job["slides"] / "a.svs")
    with monkeypatch.context() as patch:
        patch.setattr(outcomes, "versions", lambda: versions() | {"zarr": "0.0.7"})
        run(**job)
    run(**job, min_area_mm2=0.3)
    assert "zarr 0.0.7," in " ".join((job["results"] / "methods.txt").read_text().split())
