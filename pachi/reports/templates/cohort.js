// The cohort's tables. Filter and order live in the address, so Back, reload and links keep them.
const cohort = (() => {
  const colours = new Map({{ colours | tojson }});
  const tables = {{ tables | tojson }};
  const words = (name) => name.replaceAll("_", " ");
  const spaced = (text) => ` ${text.toLowerCase().replace(/[^\p{L}\p{N}\p{S}]+/gu, " ").trim()} `;
  const count = (n, thing) => `${n.toLocaleString("en")} ${thing}${n === 1 ? "" : "s"}`;
  const make = (tag, values) => Object.assign(document.createElement(tag), values);
  for (const table of Object.values(tables)) {
    table.rows = table.rows.map((cells) => ({
      ...Object.fromEntries(table.columns.map((column, n) => [column, cells[n]])),
      id: cells.at(-3),
      marks: cells.at(-2),
      text: cells.at(-1).map(spaced).join("|"),
    }));
  }
  const order = new Intl.Collator(undefined, { numeric: true }).compare;
  const isServed = /^https?:/.test(location.href) && /\/pachi-[\w-]{32}\//.test(location.pathname);

  function state() {
    const given = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
    const table = given.table === "patients" ? "patients" : "slides";
    return { search: "", show: "", patient: "", sort: "tumour_score", way: "descending", ...given, table };
  }

  const hash = (values) => `#${new URLSearchParams(Object.entries(values).filter(([, value]) => value))}`;

  // The closest kind of match wins, so that Case 1 finds neither Case 10 nor Case 2 of patient 1.
  function searched(rows, search) {
    const phrase = spaced(search), each = phrase.trim().split(" ");
    const tests = [
      (row) => row.text.includes(phrase),
      (row) => each.every((word) => row.text.includes(` ${word} `)),
      (row) => each.every((word) => row.text.includes(word)),
      (row) => spaced(row.reason ?? "").includes(phrase.trim()),
    ];
    return phrase.trim() ? rows.filter(tests.find((test) => rows.some(test)) ?? (() => false)) : rows;
  }

  // With `also`, that slide keeps its place in the list even if it no longer passes the filter.
  function select({ table, search, show, patient, sort, way }, also) {
    const sign = way === "ascending" ? 1 : -1;
    return searched(tables[table].rows, search)
      .filter((row) => (!patient || row.patient === patient) && (!show || row.marks.includes(show) || row.id === also))
      .sort(({ [sort]: a = null }, { [sort]: b = null }) =>
        a === null || b === null ? (a === null) - (b === null) : sign * (typeof a === "number" ? a - b : order(a, b)));
  }

  function aboutPatient({ slides, slides_called: called, slides_open: open, slides_not_assessable: unfit, final_category: final, call }) {
    return [
      `, ${count(slides, "slide")}: ${final ? words(final) : "not decided"}`,
      open && `, with ${open} open`,
      unfit && `, with ${unfit} not assessable`,
      `. The model: ${words(call)}`,
      called && called < slides && `, with no call on ${slides - called} of ${slides}`,
    ].filter(Boolean).join("");
  }

  // Fills the links and the line about the sheet, on a page that shows one slide. The viewer passes
  // the slides that are open now, since these tables may be a few answers behind.
  function place(id, queue) {
    const $ = (name) => document.getElementById(name), slide = tables.slides.rows.find((row) => row.id === id);
    const { at: _, ...chosen } = state(), link = (name, row, values) => row ? ($(name).href = `${row.id}.html${hash(values)}`) : $(name).removeAttribute("href");
    if (!slide) return void ($("removed").textContent = "This slide is no longer in the cohort. Its page is from an earlier run, and no table counts it.");
    if (queue) {
      const open = new Set(queue);
      for (const row of tables.slides.rows) row.marks = [...row.marks.filter((mark) => mark !== "open"), ...(open.has(row.id) ? ["open"] : [])];
    }
    const toReview = { ...chosen, table: "slides", search: "", patient: "", show: "open" }, isOwn = (row) => row.id === id;
    const listed = select(chosen, id), rows = listed.some(isOwn) ? listed : select({ ...toReview, show: "" });
    // The queue comes round again to what was passed over.
    const after = (list) => list[list.findIndex(isOwn) + 1] ?? list.find((row) => !isOwn(row));
    const at = rows.findIndex(isOwn), isQueue = chosen.show === "open" && rows === listed, left = select(toReview).length;
    $("all").hash = hash({ ...chosen, ...(isQueue && !left && { show: "" }), at: id });
    link("previous", rows[at - 1], chosen);
    link("next", isQueue ? after(rows) : rows[at + 1], chosen);
    link("queue", after(select(toReview, id)), toReview);
    $("position").textContent = isQueue ? "The queue" : `${at + 1} of ${rows.length}`;
    $("queue").textContent = `${left.toLocaleString("en")} left to review`;
    const patient = tables.patients.rows.find((row) => row.patient === slide.patient);
    const line = !patient ? [] : [
      make("a", { href: `../index.html${hash({ patient: patient.patient })}`, textContent: `Patient ${patient.patient}` }),
      `${queue ? "" : aboutPatient(patient)}. `,
    ];
    $("about").replaceChildren(...line, slide.label ? `Label: ${slide.label}.` : "");
  }

  return { colours, tables, isServed, words, make, state, hash, select, place };
})();
