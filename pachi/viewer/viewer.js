// Reviewing one slide. The server says what each answer comes to; see Case.answers.
const NO_ANSWER = "no_answer", NOT_ASSESSABLE = "not_assessable";
const STOPPED = "The viewer is not running, or the connection to it is lost. Start pachi view again, and open its new address.";
// By place, what was chosen or typed and is not saved yet. A note stays here until it is.
const unsaved = new Map();
let current = "slide", pointed, sending = Promise.resolve(), hasFailed = false;

const isAdded = (place) => place.found_by === "reviewer";
const keyOf = (place) => (place.found_by ? `${place.found_by} ${place.x} ${place.y}` : "slide");
const places = () => [...about.places, ...(pointed && !about.places.some((place) => keyOf(place) === keyOf(pointed)) ? [pointed] : [])];
const chosen = () => places().find((place) => keyOf(place) === current) ?? about.places[0];
const saidOf = (place) => ({ label: place.review || NO_ANSWER, note: place.review_note, ...unsaved.get(keyOf(place)) });

function nameOf(place) {
  if (!place.found_by) return "The whole slide";
  return place.focus ? `Focus ${place.focus}${isAdded(place) ? ", added" : ""}` : "A new focus";
}

function title(place) {
  const found = place.score ? `: ${words(place.category)} ${place.score.toFixed(2)}, ${place.diameter_mm.toFixed(1)} mm` : "";
  return `${nameOf(place)}${place.review ? ` ✓ ${words(place.review)}` : found}${place.review_note ? " ✎" : ""}`;
}

function finalWord() {
  const { final_category: category, final_tumour_mm2: area, decided_by: by } = about.final;
  const open = about.places.filter((place) => place.state === "open" && !isAdded(place)).length;
  if (!by) return ["Open", `. Answer for the whole slide${open ? `, or for the ${open === 1 ? "focus" : `${open} foci`} left` : ""}.`];
  const measured = !about.tumour.includes(category) ? "" : area ? ` Tumour: ${area.toFixed(2)} mm².` : " Its tumour is not measured.";
  return [`Final: ${words(category)}`, `, by the ${by}.${measured}`];
}

function draw() {
  const place = chosen(), { label, note } = saidOf(place), hadFocus = $("places").contains(document.activeElement);
  $("places").replaceChildren(...places().map((each) => make("button", {
    textContent: title(each), className: each.state ?? "", ariaPressed: each === place, onclick: () => choose(each),
    style: `border-left-color: ${about.placeColours[each.state] ?? "#8c959f"}`,
  })));
  if (hadFocus) $("places").querySelector('[aria-pressed="true"]').focus();
  const [word, rest] = finalWord();
  $("final").replaceChildren(make("strong", { textContent: word }), rest);
  $("chosen").replaceChildren("Your answer for ", make("strong", { textContent: nameOf(place).toLowerCase() }));
  for (const button of $("labels").children) if (button.value) button.ariaPressed = button.value === label;
  Object.assign($("confirm"), { disabled: !place.category, textContent: `Confirm ${words(place.category ?? "")}` });
  $("withdraw").disabled = label === NO_ANSWER;
  if ($("note").value.trim().split(/\s+/).join(" ") !== note && $("note").value !== note) $("note").value = note;
  $("said").replaceChildren(...about.history.toReversed().map(({ focus, label, reviewer, time, note }) =>
    make("li", { textContent: `${focus ? `Focus ${focus}` : "The slide"}: ${words(label)}, by ${reviewer} on ${time.slice(0, 10)}. ${note}` })));
  if (map) showFoci(places().slice(1), place, (clicked) => choose(clicked, false));
  if (typeof cohort !== "undefined") cohort.place(about.id, about.queue);
}

async function post(body) {
  // Without a referrer, a browser would send no origin either.
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, referrerPolicy: "strict-origin", keepalive: true };
  const response = await fetch(`${about.id}/reviews`, { ...options, body: JSON.stringify(body) }).catch(() => null);
  const type = response?.headers.get("Content-Type") ?? "";
  if (response?.ok && type.startsWith("application/json")) return response.json();
  throw new Error(type.startsWith("text/plain") ? await response.text() : STOPPED);  // Any other answer is a proxy's.
}

async function send() {
  for (const [key, change] of [...unsaved]) {
    const { place, ...given } = change, now = places().find((each) => keyOf(each) === key) ?? place, { label, note } = saidOf(now);
    try {
      Object.assign(about, await post({ focus: isAdded(place) ? "added" : place.focus, x: place.x, y: place.y, label, note }));
      if (unsaved.get(key) === change) unsaved.delete(key);
      if (pointed && keyOf(pointed) === key) pointed = null;
      const text = !given.label ? "The note is saved." : label === NO_ANSWER ? "The answer is withdrawn." : `Saved as ${words(label)}.`;
      Object.assign($("saved"), { textContent: text, className: "" });
      hasFailed = false;
    } catch (error) {
      if (unsaved.get(key)?.note === undefined) unsaved.delete(key);
      else delete unsaved.get(key).label;
      Object.assign($("saved"), { textContent: `Not saved. ${error.message}`, className: "failed" });
      hasFailed = unsaved.size > 0;
    }
    draw();
  }
}

const save = () => (sending = sending.then(send));
const edit = (change) => unsaved.set(keyOf(chosen()), { ...unsaved.get(keyOf(chosen())), place: chosen(), ...change });

function answer(label) {
  edit({ label });
  save();
}

function choose(place, move = true) {
  save();
  current = keyOf(place);
  if (!hasFailed) $("saved").textContent = "";
  draw();
  $("places").querySelector('[aria-pressed="true"]').scrollIntoView({ block: "nearest" });
  if (map && move) moveTo(place);
}

function point(where) {
  const [x, y] = fromMap(where);
  if (!about.tumour.length || !wholeSlide.contains(where)) return;
  pointed = { found_by: "reviewer", x, y, state: "open", review: "", review_note: "", rings: [] };
  choose(pointed, false);
}

// The next slide must know of this one's last answer, and a note that cannot be saved stays in sight.
async function leave(link) {
  await save();
  if (link.href && (!hasFailed || confirm("A note is not saved. Leave it behind?"))) location.assign(link.href);
}

const step = (by) => choose(places().at((places().indexOf(chosen()) + by) % places().length));
const button = (text, key, values) => make("button", { textContent: text, ariaKeyShortcuts: key, ...values });
const labelled = (label, key) => button(words(label), key, { value: label, onclick: () => answer(label) });
$("labels").append(
  ...about.colours.map(([label], n) => labelled(label, n < 9 ? String(n + 1) : "")),
  button("", "c", { id: "confirm", onclick: () => answer(chosen().category) }),
  labelled(NOT_ASSESSABLE, "0"),
  button("Withdraw", "w", { id: "withdraw", onclick: () => answer(NO_ANSWER) }),
);
const KEYS = {
  f: () => step(1),
  d: () => step(-1),
  s: () => choose(about.places[0]),
  n: () => leave($("next")),
  p: () => leave($("previous")),
  q: () => leave($("queue")),
  t: () => $("note").focus(),
  a: () => map && point(map.getCenter()),
  h: () => overlay?.setOpacity(Number(overlay.options.opacity) ? 0 : $("opacity").value),
  ...Object.fromEntries([...$("labels").children].map((each) => [each.ariaKeyShortcuts, () => each.click()])),
};
// Before Leaflet, which would zoom on some digits and keep Escape to itself.
addEventListener("keydown", (event) => {
  const action = event.key === "Escape" ? () => { $("note").blur(); $("map").focus(); } : event.target !== $("note") && KEYS[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  event.stopPropagation();
  action();
}, true);
$("note").oninput = () => edit({ note: $("note").value });
$("note").onblur = ({ relatedTarget }) => setTimeout(save, $("labels").contains(relatedTarget) ? 1000 : 0);
document.onvisibilitychange = onpagehide = send;
onpageshow = ({ persisted }) => persisted && location.reload();
document.querySelector("nav").onclick = (event) => {
  if (!event.target.href || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  leave(event.target);
};
Object.assign($("other"), { href: `../pages/${about.id}.html${location.hash}`, textContent: "Report", hidden: false });
if (about.map) {
  showSlide();
  map.on("contextmenu", ({ latlng }) => point(latlng));
  $("map").focus();
}
draw();
