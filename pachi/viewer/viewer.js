// The viewer's page. At zoom 0 a pixel of the screen is a unit of the map; see pictures.py.
const $ = (id) => document.getElementById(id);
const make = (tag, values) => Object.assign(document.createElement(tag), values);
const TUMOUR_COLOUR = about.colours.at(-1)[1];
// What can be reviewed: the slide, each focus, and last any place that the reviewer points at.
const places = [{ focus: "", category: about.category }, ...about.foci];
let current = 0, map, toMap, overlay, outlines, pointer;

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
  const entries = $("layer").value === "classes" ? about.colours : [[`stronger where ${about.strength}`, TUMOUR_COLOUR]];
  $("legend").replaceChildren(...entries.flatMap(([name, colour]) => [make("span", { className: "swatch", style: `background: ${colour}` }), `${name} `]));
}

function showSlide() {
  const { size, origin, unitsPerPx, picturePx } = about.map, bounds = L.latLngBounds([0, 0], [size[1], size[0]]);
  const crs = L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0, 1, 0) });
  const zooms = { minZoom: Math.min(0, -Math.ceil(Math.log2(Math.max(...size) / picturePx))), maxZoom: 2 };
  toMap = ([x, y]) => [(y - origin[1]) * unitsPerPx[1], (x - origin[0]) * unitsPerPx[0]];
  map = L.map("map", { crs, ...zooms, zoomSnap: 0.25, attributionControl: false, maxBounds: bounds.pad(1) });
  const layer = { ...zooms, bounds, tileSize: picturePx };
  L.tileLayer(`${about.id}/{halvings}/{x}/{y}.jpg`, { ...layer, maxNativeZoom: 0, halvings: ({ z }) => -z }).addTo(map);
  overlay = Object.assign(L.gridLayer({ ...layer, opacity: $("opacity").value, zIndex: 2, className: "overlay" }), { createTile: paint }).addTo(map);
  outlines = about.foci.map((focus, n) => L.polygon(focus.rings.map((ring) => ring.map(toMap)), { color: "black", weight: 2, fillOpacity: 0 })
    .bindTooltip(`Focus ${focus.focus}`, { className: "number-tip" }).on("click", () => choose(n + 1, false)).addTo(map));
  scaleBar().addTo(map);
  map.fitBounds(bounds, { animate: false });
  places[0].bounds = bounds;
  map.on("contextmenu", ({ latlng }) => {
    const [x, y] = [latlng.lng, latlng.lat].map((units, n) => Math.round(origin[n] + units / unitsPerPx[n]));
    places[about.foci.length + 1] = { focus: "added", x, y };
    pointer?.remove();
    pointer = L.circleMarker(latlng, { color: "#005a9e" }).addTo(map);
    choose(about.foci.length + 1, false);
  });
  $("opacity").oninput = () => overlay.setOpacity($("opacity").value);
  $("layer").onchange = () => { overlay.redraw(); legend(); };
  legend();
}

const saidOf = (place) => about.reviews.filter((review) => review.focus === place.focus);

function title(place) {
  if (place.focus === "added") return `A new focus at x ${place.x}, y ${place.y}`;
  const last = saidOf(place).at(-1), verdict = last ? ` ✓ ${last.label}` : "";
  if (!place.focus) return `The whole slide${verdict}`;
  return `Focus ${place.focus}: ${place.category} ${place.score.toFixed(2)}, ${place.diameter_mm.toFixed(2)} mm${verdict}`;
}

function draw() {
  const place = places[current];
  $("places").replaceChildren(...places.map((each, n) => {
    const button = make("button", { textContent: title(each), onclick: () => choose(n) });
    button.setAttribute("aria-pressed", n === current);
    return button;
  }));
  Object.assign($("confirm"), { hidden: !place.category, textContent: `Confirm ${place.category}` });
  $("said").replaceChildren(...saidOf(place).map(({ label, focus, x, y, reviewer, time, note }) =>
    make("li", { textContent: `${label}${focus === "added" ? ` at x ${x}, y ${y}` : ""}, by ${reviewer} on ${time.slice(0, 10)}. ${note}` })));
  outlines?.forEach((outline, n) => outline.setStyle(n + 1 === current ? { color: "#005a9e", weight: 4 } : { color: "black", weight: 2 }));
}

function choose(number, move = true) {
  current = number;
  $("saved").textContent = "";
  draw();
  $("places").children[number].scrollIntoView({ block: "nearest" });
  const bounds = number ? outlines[number - 1]?.getBounds().pad(0.3) : places[0].bounds;
  if (move && bounds) map.fitBounds(bounds, { animate: false, maxZoom: 0 });
}

async function save(label) {
  const { focus, x, y } = places[current], body = JSON.stringify({ focus, x, y, label, note: $("note").value });
  try {
    // Without a referrer, a browser would send no origin either.
    const response = await fetch(`${about.id}/reviews`, { method: "POST", headers: { "Content-Type": "application/json" }, body, referrerPolicy: "strict-origin" });
    if (!response.ok) throw new Error(await response.text());
    about.reviews = await response.json();
    $("note").value = "";
    Object.assign($("saved"), { textContent: `Saved as ${label}.`, className: "" });
    draw();
  } catch (error) {
    Object.assign($("saved"), { textContent: `Not saved. ${error.message}`, className: "failed" });
  }
}

const KEYS = {
  f: () => choose((current + 1) % (about.foci.length + 1)),
  d: () => choose((current + about.foci.length) % (about.foci.length + 1)),
  n: () => $("next").click(),
  p: () => $("previous").click(),
  h: () => overlay?.setOpacity(Number(overlay.options.opacity) ? 0 : $("opacity").value),
};
document.onkeydown = (event) => {
  if (event.target !== $("note") && !event.ctrlKey && !event.metaKey && !event.altKey) KEYS[event.key]?.();
};
$("confirm").onclick = () => save(places[current].category);
$("labels").append(...about.colours.map(([label]) => make("button", { textContent: label, onclick: () => save(label) })));
Object.assign($("other"), { href: `../pages/${about.id}.html${location.hash}`, textContent: "Report", hidden: false });
if (typeof cohort !== "undefined") cohort.place(about.id);
if (about.map) showSlide();
draw();
