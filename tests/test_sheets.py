"""Finding slides in folders and sheets, and reading settings."""

import csv
import re

import openpyxl
import pytest
import synthetic
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, read_csv

from pachi._plumbing.csv_files import write_csv
from pachi.config import Settings, load_settings, schema
from pachi.datasets import sheets as tables
from pachi.datasets.discovery import find_slides, slide_id
from pachi.errors import InputError
from pachi.slides.readers.formats import open_slide

NAMES = st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1).filter(
    lambda s: s == s.strip()
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sheets")
    (folder / "scans").mkdir()
    for name in ("007.svs", "a,b.svs"):
        (folder / "scans" / name).touch()
    return folder


def read(folder, text):
    (folder / "sheet.csv").write_text(text, encoding="utf-8", newline="")
    return find_slides(folder / "sheet.csv")


@pytest.mark.parametrize(
    "text",
    [
        "path,patient,mpp\nscans/007.svs,NA,0.25\n",
        "\ufeffPath;Patient;MPP\r\nscans\\007.svs;NA;0,25\r\n;;\r\n",
        "sep=\t\nMy cohort, 2024\n\n PATH \tpatient\tmpp\t\n\nscans/007.svs \t NA\t0.25 µm\t",
        '"path", "patient", "mpp"\r"./scans/007.svs", "NA", "2.5e-1"',
        ",,,\n,mpp,path,patient\n,.25,scans/007.svs,NA",
    ],
)
def test_a_sheet_reads_the_same_however_it_was_saved(folder, text):
    (slide,) = read(folder, text)
    assert (slide.name, slide.patient, slide.mpp, slide.extra) == ("007", "", 0.25, {})


def test_a_workbook_reads_as_its_author_sees_it(folder):
    book = openpyxl.Workbook()
    book.active.append(["Notes on this cohort"])
    page = book.create_sheet("slides")
    for row in (
        ["Title"],
        [],
        ["Path", "Slide", "Patient", "Age"],
        ["scans/a,b.svs", 7, 12.0, 61.5],
    ):
        page.append(row)
    page["B4"].number_format = "000"
    book.save(folder / "sheet.XLSX")
    (slide,) = find_slides(folder / "sheet.XLSX")
    assert (slide.name, slide.patient, slide.extra) == ("007", "12", {"Age": "61.5"})


def test_all_of_a_sheets_problems_are_listed_at_once(folder):
    text = "path,mpp,roi\nnone.svs\nscans/007.svs,40x,gone.xml\n,1\n"
    text += "scans/007.svs\nscans/a,b.svs,1,,\nscans\n"
    with pytest.raises(InputError) as caught:
        read(folder, text + "scans/007.svs,1,,extra")
    for problem in (
        "row 2: path 'none.svs'",
        "'40x'",
        "'gone.xml'",
        "row 4: path is empty",
        "two slides",
        "holds 2 slides",
        "more cells",
    ):
        assert problem in str(caught.value)


@pytest.mark.parametrize("path", ["\\", "/", "."])
def test_a_row_that_names_a_folder_does_not_search_below_it(folder, path):
    with pytest.raises(InputError, match=r"row 2: the folder .* holds 0 slides"):
        read(folder, f"path\n{path}")


def test_a_sheet_past_the_limit_or_in_another_encoding_is_refused(folder, monkeypatch):
    monkeypatch.setattr(tables, "MAX_SHEET_ROWS", 5)
    with pytest.raises(InputError, match="more than 5 rows"):
        read(folder, "path\n" + "a\n" * 1000)
    (folder / "sheet.csv").write_bytes("path\nZoë.svs".encode("cp1252"))
    with pytest.raises(InputError, match="not UTF-8"):
        find_slides(folder / "sheet.csv")


@given(NAMES, st.sampled_from(",;\t"))
def test_any_name_survives_from_sheet_to_table(folder, name, separator):
    with (folder / "any.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(
            [["path", "slide"], ["scans/007.svs", name]]
        )
    (slide,) = find_slides(folder / "any.csv")
    assert slide.name == name
    write_csv(folder / "out.csv", [{"slide": name}])
    (cell,) = (row["slide"] for row in read_csv(folder / "out.csv"))
    assert cell in (name, f"'{name}")
    assert cell[0] not in "=+-@" or re.fullmatch(r"[-+][\d.,eE+-]+", cell)


@given(NAMES, NAMES)
def test_ids_are_safe_and_differ_when_names_do(first, second):
    assert re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}", slide_id(first))
    assert (slide_id(first) == slide_id(second)) == (first == second)
    assert slide_id(slide_id(first)) == slide_id(first)


PIECES = st.sampled_from(
    ["path", "mpp", "roi", "scans/007.svs", ",", ";", "\t", "\n", '"', "0,5", "\0", "~x", "x" * 300]
)


@given(st.lists(PIECES | st.text(max_size=3), max_size=20).map("".join))
def test_any_text_gives_slides_or_a_clear_error(folder, text):
    try:
        slides = read(folder, "path,mpp\n" + text)
    except InputError as error:
        assert "sheet.csv" in str(error)
    else:
        assert {slide.name for slide in slides} == {"007"}


def test_a_folder_yields_each_slide_once_and_no_side_file(tmp_path):
    names = [
        "a.SVS",
        "._a.svs",
        "a.jpg",
        "a_label.png",
        "Thumbs.db",
        "deep/er/b.ndpi",
        "m.mrxs",
        "m/Data0000.dat",
        "m/x.tif",
    ]
    for name in (
        *names,
        "z.ome.zarr/0/c.tif",
        "plain.JPG",
        "results/.pachi/x",
        "results/heatmaps/a.png",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    for series in ("one", "two"):
        synthetic.write_dicom(tmp_path / "mixed", synthetic.tissue("normal"), 1, series)
    slides = {slide.name: slide for slide in find_slides(tmp_path)}
    assert list(slides) == ["a", "b", "m", "one0", "plain", "two0", "z"]
    assert slides["one0"].parts == [str(tmp_path / "mixed/one1.dcm")]


@pytest.mark.parametrize("name", ["IM00000{}", "1.2.840.7.{}", "level{}.dicom"])
def test_a_dicom_series_is_one_slide_whatever_its_files_are_called(tmp_path, name):
    folder = synthetic.write_dicom(tmp_path / "S1", synthetic.tissue("normal"), 1)
    files = [f.rename(folder / name.format(n)) for n, f in enumerate(sorted(folder.iterdir()))]
    (folder / "DICOMDIR").write_bytes(bytes(128) + b"DICM")
    (folder / "README").write_text("Scanned in May.")
    (slide,) = find_slides(tmp_path)
    assert (slide.name, [slide.path, *slide.parts]) == ("S1", list(map(str, files)))
    assert find_slides(files[0])[0].parts == slide.parts
    assert open_slide(files[0]).mpp == pytest.approx((1, 1))


@pytest.mark.parametrize(
    "config",
    [
        *({name: "s3://bucket/out"} for name in ("results", "scratch", "slides", "encoder")),
        {"sources": [{"kind": "patches", "path": ["here", "s3://bucket/out"]}]},
    ],
)
def test_a_url_is_not_taken_for_a_folder(config):
    with pytest.raises(InputError, match=f"{next(iter(config))}=s3://bucket/out is a URL"):
        load_settings(config)


def test_whatever_looks_like_a_slide_is_found_or_logged(tmp_path, caplog):
    found = ["case2_macro.svs", "c.vsi", "d.isyntax", "used/e.svs", "used/more/f.ndpi"]
    logged = ["g_label.tif", ".h.svs", "i.svs.gz", "j.svs.part", "used/heatmaps", ".old"]
    for name in (*found, *logged[:4], "used/heatmaps/e.png", ".old/k.svs", "used/.pachi/x"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert {slide.path for slide in find_slides(tmp_path)} == {str(tmp_path / n) for n in found}
    skipped = {message.partition(": ")[0] for message in caplog.messages}
    assert skipped == {f"Skipped {tmp_path / name}" for name in logged}


@pytest.mark.parametrize(
    "later",
    ['"scans/a,b.svs",\n', "scans/007.svs,fine\n", 'scans/007.svs,5"\n', "x,y\n" * 50_000],
    ids=["quoted path", "never closed", "closed by another", "long"],
)
def test_a_stray_quote_stops_the_run_and_swallows_no_row(folder, later):
    with pytest.raises(InputError, match=r"quote .* in row 2|row 2: it has more cells"):
        read(folder, f'path,notes\nscans/007.svs,"large\n{later}')


def test_a_note_may_have_lines_and_quotes(folder):
    text = 'path,notes\nscans/007.svs,"large,\nand ""odd"""\n"scans/a,b.svs" ,5" across'
    assert [slide.extra["notes"] for slide in read(folder, text)] == [
        'large,\nand "odd"',
        '5" across',
    ]


def test_two_slides_of_one_name_are_both_named(tmp_path):
    for name in ("a.svs", "a.ndpi"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"a\.ndpi and .*a\.svs"):
        find_slides(tmp_path)


def test_every_wrong_setting_is_listed():
    with pytest.raises(InputError) as caught:
        load_settings(
            {"Devise": "cpu", "mpp": 500, "model": "nowhere", "exports": "h5", "results": "{x}"}
        )
    for problem in (
        "Did you mean device?",
        "mpp: 500",
        "model=nowhere",
        "'h5' is not one of",
        "would expand",
    ):
        assert problem in str(caught.value)
    typed = load_settings(
        {"device": "CPU", "keep_tiles": "true", "exports": "features, ome-zarr", "mpp": "0.5"}
    )
    assert (typed.device, typed.keep_tiles, typed.exports, typed.mpp) == (
        "cpu",
        True,
        ["features", "ome-zarr"],
        0.5,
    )


def test_the_schema_the_settings_the_config_and_its_manual_agree():
    assert list(schema()["properties"]) == list(Settings.__annotations__)
    assert load_settings(
        yaml.safe_load((ROOT / "config/config.yaml").read_text())
    ) == load_settings({})
    manual = (ROOT / "config/README.md").read_text()
    assert [name for name in Settings.__annotations__ if f"`{name}`" not in manual] == []
