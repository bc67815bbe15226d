// The cohort's tables. Filter and order live in the address, so Back, reload and links keep them.
const cohort = (() => {
  const colours = new Map(Object.entries({{ colours | tojson }}));
  const tables = {{ tables | tojson }};
  for (const table of Object.values(tables)) {
    table.rows = table.rows.map((cells) => ({
      ...Object.fromEntries(table.columns.map((column, n) => [column, cells[n]])),
      id: cells.at(-3),
      marks: cells.at(-2),
      text: ` ${[...cells.slice(0, -3).filter((cell) => typeof cell === "string"), cells.at(-1)].join(" ").toLowerCase()} `,
    }));
  }
  const order = new Intl.Collator(undefined, { numeric: true }).compare;

  function state() {
    const given = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
    const table = given.table === "patients" ? "patients" : "slides";
    return { search: "", show: "", sort: "tumour_score", way: "descending", ...given, table };
  }

  function select({ table, search, show, sort, way }) {
    let { rows } = tables[table];
    for (const word of search.toLowerCase().split(/\s+/).filter(Boolean)) {
      // A whole word wins over a part of one, so that P2 does not find P20.
      const whole = rows.filter((row) => row.text.includes(` ${word} `));
      rows = whole.length ? whole : rows.filter((row) => row.text.includes(word));
    }
    const sign = way === "ascending" ? 1 : -1;
    return rows.filter((row) => !show || row.marks.includes(show)).sort(({ [sort]: a = null }, { [sort]: b = null }) =>
      a === null || b === null ? (a === null) - (b === null) : sign * (typeof a === "number" ? a - b : order(a, b)));
  }

  // Fills the links and the line about the sheet, on a page that shows one slide.
  function place(id) {
    const slide = tables.slides.rows.find((row) => row.id === id);
    document.getElementById("all").hash = location.hash;
    if (!slide) return;
    const chosen = select(state());
    const rows = chosen.some((row) => row.id === id) ? chosen : select({ ...state(), table: "slides", search: "", show: "" });
    const at = rows.findIndex((row) => row.id === id);
    for (const [name, row] of [["previous", rows[at - 1]], ["next", rows[at + 1]]]) {
      if (row) Object.assign(document.getElementById(name), { href: `${row.id}.html${location.hash}`, hidden: false });
    }
    document.getElementById("position").textContent = `${at + 1} of ${rows.length}`;
    const patient = tables.patients.rows.find((row) => row.patient === slide.patient);
    document.getElementById("about").textContent = [
      patient && `Patient ${patient.patient}: ${patient.call} over ${patient.slides} slide(s).`,
      slide.label && `Label: ${slide.label}.`,
      slide.review && `Reviewed as ${slide.review}.`,
    ].filter(Boolean).join(" ");
  }

  return { colours, tables, state, select, place };
})();
