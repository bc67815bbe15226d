"""Reading datasets, and splitting them without leaks."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import synthetic
import tifffile
from support import DATA, needs_data, read_csv

from pachi.datasets.bach import read_bach
from pachi.datasets.breakhis import breakhis_patch, read_breakhis, read_official_folds
from pachi.datasets.images import at_scale, load_image
from pachi.datasets.patch import Patch
from pachi.datasets.patches import read_patches
from pachi.errors import SlideError
from pachi.evaluation.folds import assign_folds, group_images
from pachi.training.benchmarks.protocols import BACH_PROBLEMS, BREAKHIS_PROBLEMS, make_splits

NAME = "SOB_M_DC-14-2523CD-400-012.png"


@pytest.mark.parametrize(
    "layout", ["BreaKHis_v1/BreaKHis_v1/a/b", "BreaKHis 400X/train/malignant", "400X/ductal"]
)
def test_a_breakhis_name_says_everything_in_any_layout(tmp_path, layout):
    (tmp_path / layout).mkdir(parents=True)
    for name in (NAME, f"._{NAME}", "Thumbs.db", "example.png"):
        (tmp_path / layout / name).touch()
    (patch,) = read_breakhis(tmp_path)
    assert (patch.label, patch.patient, patch.magnification) == ("ductal_carcinoma", "2523", 400)


@pytest.mark.parametrize("widen", [257, 1])
def test_sixteen_bit_tiffs_read_as_their_eight_bit_selves(tmp_path, widen):
    pixels = synthetic.tissue("benign")
    tifffile.imwrite(tmp_path / "a.tif", pixels.astype("u2") * widen, photometric="rgb")
    np.testing.assert_array_equal(load_image(tmp_path / "a.tif"), pixels)


def test_class_folders_and_a_sheet_are_the_same_dataset(tmp_path):
    synthetic.write_patches(tmp_path, {"In situ": "in_situ", "in_situ": "in_situ"}, 1)
    (tmp_path / "sheet.csv").write_text(
        "path,label\nIn situ/00.png,In situ\nin_situ/00.png,INSITU\n"
    )
    patches = read_patches(tmp_path, 0.5)
    assert patches == read_patches(tmp_path / "sheet.csv", 0.5)
    assert {patch.label for patch in patches} == {"In situ"}
    with pytest.raises(SlideError, match="covers 224 x 112 µm, and the model needs 291"):
        at_scale(patches[0], 1.3)


def test_a_users_file_is_not_taken_for_bachs_by_its_name(tmp_path):
    for folder in ("mine", "Photos"):
        (tmp_path / folder / "benign").mkdir(parents=True)
        (tmp_path / folder / "benign/b045.png").touch()
    for mpp in (None, 0.25):
        (mine,) = read_patches(tmp_path / "mine", mpp)
        assert (mine.mpp, mine.field_um, mine.test) == (mpp, None, False)
    (bach,), (rescaled,) = (read_patches(tmp_path / "Photos", mpp) for mpp in (None, 0.25))
    assert (round(bach.field_um[0]), bach.test) == (860, True)
    assert (rescaled.mpp, rescaled.field_um) == (0.25, None)


def test_identical_files_and_neighbouring_names_stay_together():
    patches = [Patch(Path(f"{n:02}.png"), "a", patient=str(n) if n < 10 else "") for n in range(30)]
    contents = ["same" if n in (2, 7) else str(n) for n in range(30)]
    groups = group_images(patches, contents)
    assert groups[2] == groups[7]
    assert len(set(groups)) == 9 + 5
    assert all(len(set(block)) == 1 for block in groups[10:].reshape(5, 4))
    folds = assign_folds(groups, ["a"] * 30, 5, seed=0)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))


@pytest.fixture(scope="module")
def listing():
    return [
        breakhis_patch(Path(row["archive_path"]))
        for row in read_csv(DATA / "breakhis/lists/listing.csv")
    ]


def _splits(patches, problem, protocol, seed=0, official=()):
    # Case 13412 is filed under two subtypes with the same pictures, which this name ignores.
    contents = np.array([patch.path.stem.partition("-")[2] for patch in patches])
    groups, part = (
        group_images(patches, contents),
        np.flatnonzero([problem.includes(p) for p in patches]),
    )
    chosen = [patches[n] for n in part]
    return (
        chosen,
        contents[part],
        make_splits(problem, protocol, chosen, groups[part], contents[part], official, seed),
    )


@needs_data
@pytest.mark.parametrize("seed", [0, 1])
def test_no_case_or_duplicate_crosses_a_patient_split_of_all_breakhis(listing, seed):
    assert len(listing) == 7909
    assert len({patch.patient for patch in listing}) == 70
    seen = set()
    for problem in (problem for problem in BREAKHIS_PROBLEMS if "patient" in problem.protocols):
        chosen, contents, splits = _splits(listing, problem, "patient", seed)
        cases = np.array([patch.path.name.split("-")[2].rstrip("ABCDEFGH") for patch in chosen])
        for train, test in splits:
            assert not set(cases[train]) & set(cases[test])
            assert not set(contents[train]) & set(contents[test])
        assert (sum(test for _, test in splits) == 1).all()
        seen |= set(chosen)
    assert len(seen) == 7909


@needs_data
def test_the_official_and_eva_splits_are_the_published_ones(listing):
    _, _, ((_, test),) = _splits(listing, BREAKHIS_PROBLEMS[-1], "eva")
    assert test.sum() == 339
    _, _, splits = _splits(
        listing, BREAKHIS_PROBLEMS[0], "official", official=read_official_folds(DATA / "breakhis")
    )
    rows = [
        row for row in read_csv(DATA / "breakhis/lists/listing.csv") if row["magnification"] == "40"
    ]
    assert len(splits) == 5
    assert splits[2][1].tolist() == [row["fold3"] == "test" for row in rows]


@needs_data
def test_bachs_split_is_the_leaderboards_and_shares_no_patient():
    patches = read_bach(DATA / "bach/Photos")
    published = {
        Path(row["file"]).stem: row["split"] == "test" for row in read_csv(DATA / "bach/labels.csv")
    }
    assert {patch.path.stem: patch.test for patch in patches} == published
    names = [patch.path.stem for patch in patches]
    ((train, test),) = make_splits(
        BACH_PROBLEMS[0], "patient", patches, group_images(patches, names), names, [], 0
    )
    assert Counter(zip(train, test, strict=True)) == {(True, False): 268, (False, True): 132}
    patients = np.array([patch.patient for patch in patches])
    assert set(patients[train]) & set(patients[test]) <= {""}
