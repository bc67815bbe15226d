// The slide, with its overlay and its foci. At zoom 0 a pixel of the screen is a unit of the map; see pictures.py.
const $ = (id) => document.getElementById(id);
const make = (tag, values) => Object.assign(document.createElement(tag), values);
const words = (name) => name.replaceAll("_", " ");
const TUMOUR_COLOUR = about.colours.at(-1)[1];
// They differ in their lines too, for readers who cannot tell the colours apart.
const LINES = { open: { weight: 2 }, confirmed: { weight: 5 }, dismissed: { weight: 2, dashArray: "3 7" }, not_assessable: { weight: 3, dashArray: "14 8" } };
let map, overlay, outlines, wholeSlide;

const toMap = ([x, y]) => [(y - about.map.origin[1]) * about.map.unitsPerPx[1], (x - about.map.origin[0]) * about.map.unitsPerPx[0]];
const fromMap = ({ lng, lat }) => [lng, lat].map((units, n) => Math.round(about.map.origin[n] + units / about.map.unitsPerPx[n]));

function scaleBar() {
  const control = L.control({ position: "bottomleft" }), bar = make("div", { className: "scale" });
  control.onAdd = () => bar;
  map.on("zoomend", () => {
    const umPerPx = about.map.unitUm / 2 ** map.getZoom(), decade = 10 ** Math.floor(Math.log10(160 * umPerPx));
    const um = decade * [5, 2, 1].find((n) => n * decade <= 160 * umPerPx);
    bar.style.width = `${um / umPerPx}px`;
    bar.textContent = um < 1000 ? `${um} µm` : `${um / 1000} mm`;
  });
  return control;
}

function paint({ x, y, z }) {
  const { picturePx, tileSize: [width, height], tiles } = about.map, scale = 2 ** z;
  const canvas = make("canvas", { width: picturePx, height: picturePx }), context = canvas.getContext("2d");
  const edge = (n, side, shift) => Math.round(n * side * scale - shift * picturePx), byClass = $("layer").value === "classes";
  for (const [row, column, leading, percent] of tiles) {
    const left = edge(column, width, x), top = edge(row, height, y), right = edge(column + 1, width, x), bottom = edge(row + 1, height, y);
    if (right <= 0 || bottom <= 0 || left >= picturePx || top >= picturePx) continue;
    context.globalAlpha = byClass ? 1 : percent / 100;
    context.fillStyle = byClass ? about.colours[leading][1] : TUMOUR_COLOUR;
    context.fillRect(left, top, right - left, bottom - top);
  }
  return canvas;
}

function legend() {
  const strength = `stronger where ${about.tumour.length ? "tumour is likelier" : "attention is higher"}`;
  const entries = $("layer").value === "classes" ? about.colours : [[strength, TUMOUR_COLOUR]];
  $("legend").replaceChildren(...entries.flatMap(([name, colour]) => [make("span", { className: "swatch", style: `background: ${colour}` }), `${words(name)} `]));
}

function showOverlay(layer) {
  overlay = Object.assign(L.gridLayer({ ...layer, opacity: $("opacity").value, zIndex: 2, className: "overlay" }), { createTile: paint }).addTo(map);
  $("opacity").oninput = () => overlay.setOpacity($("opacity").value);
  $("layer").onchange = () => { overlay.redraw(); legend(); };
  legend();
}

function showSlide() {
  const { size, picturePx } = about.map, bounds = wholeSlide = L.latLngBounds([0, 0], [size[1], size[0]]);
  const crs = L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0, 1, 0) });
  const zooms = { minZoom: Math.min(0, -Math.ceil(Math.log2(Math.max(...size) / picturePx))), maxZoom: 2 };
  map = L.map("map", { crs, ...zooms, zoomSnap: 0.25, attributionControl: false, maxBounds: bounds.pad(1) });
  const layer = { ...zooms, bounds, tileSize: picturePx };
  L.tileLayer(`${about.id}/{halvings}/{x}/{y}.jpg`, { ...layer, maxNativeZoom: 0, halvings: ({ z }) => -z }).addTo(map);
  if (about.map.tiles.length) showOverlay(layer);
  outlines = L.layerGroup().addTo(map);
  if (about.map.unitUm) scaleBar().addTo(map);
  map.fitBounds(bounds, { animate: false });
}

// A place that has no answer yet, or was typed into reviews.csv, may have only its point.
function shapeOf(place, style) {
  return place.rings.length ? L.polygon(place.rings.map((ring) => ring.map(toMap)), style) : L.circleMarker(toMap([place.x, place.y]), style);
}

function showFoci(foci, chosen, choose) {
  outlines.clearLayers();
  for (const place of foci) {
    if (place === chosen) shapeOf(place, { color: "#54aeff", weight: 12, opacity: 0.6, fill: false, interactive: false }).addTo(outlines);
    shapeOf(place, { ...LINES[place.state], color: about.placeColours[place.state], fillOpacity: 0, className: place.state })
      .bindTooltip(place.focus ? `Focus ${place.focus}` : "A new focus", { className: "number-tip" }).on("click", () => choose(place)).addTo(outlines);
  }
}

function moveTo(place) {
  if (place.rings?.length === 0) return map.panTo(toMap([place.x, place.y]), { animate: false });
  map.fitBounds(place.rings ? shapeOf(place).getBounds().pad(0.3) : wholeSlide, { animate: false, maxZoom: 0 });
}
