import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, needs_data

from pachi.errors import SlideError
from pachi.slides import regions
from pachi.slides.regions import read_regions

OUTER, HOLE = [(0, 0), (100, 0), (100, 100), (0, 100)], [(20, 20), (40, 20), (40, 40), (20, 40)]


def _vertices(tag, points):
    return "".join(f'<{tag} Order="{n}" X="{x}" Y="{y},0"/>' for n, (x, y) in enumerate(points))


FILES = {
    "qupath.geojson": json.dumps(
        {
            "type": "Feature",
            "geometry": {
                "type": "Polygon",
                "coordinates": [[(x - 5, y - 7) for x, y in r] for r in (OUTER, HOLE)],
            },
            "properties": {"classification": {"name": "Tumour"}},
        }
    ),
    "asap.xml": f"""<ASAP_Annotations><Annotations>
        <Annotation Type="Polygon" PartOfGroup="Tumour">
        {_vertices("Coordinate", OUTER)}</Annotation>
        <Annotation Type="Polygon" PartOfGroup="Exclusion">
        {_vertices("Coordinate", HOLE)}</Annotation>
        </Annotations></ASAP_Annotations>""",
    "aperio.XML": f"""<Annotations><Annotation Name="Tumour"><Regions>
        <Region Type="0" NegativeROA="1">{_vertices("Vertex", HOLE)}</Region>
        <Region Type="0" NegativeROA="0">{_vertices("Vertex", OUTER)}</Region>
        </Regions></Annotation></Annotations>""",
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_holed_square_and_only_qupath_is_offset(tmp_path, name):
    (tmp_path / name).write_text(FILES[name])
    ((label, area),) = read_regions(tmp_path / name, (5, 7)).items()
    assert (label, area.bounds, area.area) == ("Tumour", (0, 0, 100, 100), 9600)


@needs_data
def test_real_exports_are_read():
    areas = {path.name: read_regions(path) for path in (DATA / "annotations").iterdir()}
    assert len(areas) == 6
    assert areas["holed.geojson"].popitem()[1].interiors
    assert set(areas["qupath05.geojson"]) == {"UT", "I"}


def test_too_many_vertices_and_entity_tricks_are_refused(tmp_path, monkeypatch):
    (tmp_path / "a.xml").write_text('<!DOCTYPE a [<!ENTITY b "c">]><Annotations>&b;</Annotations>')
    with pytest.raises(SlideError, match="cannot be read"):
        read_regions(tmp_path / "a.xml")
    monkeypatch.setattr(regions, "MAX_VERTICES", 5)
    (tmp_path / "a.xml").write_text(FILES["asap.xml"])
    with pytest.raises(SlideError, match="more than 5 vertices"):
        read_regions(tmp_path / "a.xml")


KEYS = st.sampled_from(
    ["type", "features", "geometry", "coordinates", "properties", "classification"]
)
JUNK = st.recursive(
    st.none()
    | st.floats()
    | st.integers()
    | st.sampled_from(["Polygon", "Feature", "MultiPolygon"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner),
)
RINGS = st.lists(
    st.lists(st.tuples(*[st.integers(0, 9) | st.floats()] * 2), max_size=8), max_size=3
)
POLYGONS = st.builds(dict, type=st.just("Polygon"), coordinates=RINGS | JUNK)


@given(JUNK | POLYGONS)
def test_any_json_gives_valid_areas_or_a_clear_error(tmp_path_factory, document):
    path = tmp_path_factory.getbasetemp() / "any.geojson"
    path.write_text(json.dumps(document))
    try:
        areas = read_regions(path)
    except SlideError as error:
        assert "region file" in str(error) and "any." not in str(error)
    else:
        assert all(area.is_valid and area.area > 0 for area in areas.values())


@given(
    st.sampled_from(["asap.xml", "aperio.XML"]),
    st.integers(0, 600),
    st.integers(0, 30),
    st.text(max_size=3),
)
def test_any_edit_of_xml_gives_valid_areas_or_a_clear_error(tmp_path_factory, name, at, cut, put):
    path = tmp_path_factory.getbasetemp() / "any.xml"
    path.write_text(FILES[name][:at] + put + FILES[name][at + cut :])
    try:
        assert all(area.is_valid for area in read_regions(path).values())
    except SlideError as error:
        assert "region file" in str(error) and "any." not in str(error)
