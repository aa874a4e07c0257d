// One key's history as it was known on any day. The server says what was known, so delays and
// deletions count as they do in a join.

import { lines, position } from "./charts.js";
import { $, html, isNumber, isTime, query, quoted } from "./page.js";

const MOST_KEYS = 1_000;
const MOST_POINTS = 5_000;

let sources = [], keys = [], columns = [], vintages = [], latest = [], room = [];

const source = () => sources[$("source").selectedIndex];
const keyColumns = () => source().key?.split(", ") ?? [];
const typeOf = (name) => columns.find((own) => own.name.toLowerCase() === name.toLowerCase()).type;
const offer = (id, names) => $(id).replaceChildren(...names.map((name) => html("option", { value: name }, name)));

// `known` is a time, or else all versions are wanted. The rows are the newest by their first column.
async function ask(selected, known) {
  const tests = keyColumns().map((name, place) => `${quoted(name)}::VARCHAR IS NOT DISTINCT FROM $k${place}`);
  const params = Object.fromEntries(Object.values(keys[$("key").selectedIndex] ?? {}).map((own, place) => [`k${place}`, own]));
  const when = known === undefined ? "" : `FOR SYSTEM_TIME AS OF $known::${typeOf(source().known)}`;
  const sql = `SELECT ${selected} FROM ${quoted(source().name)} ${when} WHERE ${["true", ...tests].join(" AND ")} ORDER BY 1 DESC LIMIT ${MOST_POINTS}`;
  return (await query(sql, { ...params, known })).rows.reverse();
}

async function points(known) {
  const rows = await ask(`${quoted(source().event)} AS event, ${quoted($("value").value)} AS value`, known);
  return rows.map(({ event, value }) => [position(event, typeOf(source().event)), position(value, "DOUBLE"), `${event}: ${value}`]);
}

// The slider's last stop is after every row has become usable.
const end = () => (isTime(typeOf(source().known)) ? "2200-01-01" : Math.max(2 ** 31 - 1, 2 * vintages.at(-1)));

async function draw() {
  const known = vintages[$("known").valueAsNumber];
  const [shown, last] = [known === undefined ? latest : await points(known), new Map(latest)];
  const series = [
    { name: "as known now", colour: "ghost", points: latest },
    { name: `as known ${known === undefined ? "now" : `on ${known}`}`, colour: "c0", points: shown },
    { name: "revised since", colour: "c1", isDots: true, points: shown.filter(([event, value]) => last.get(event) !== value) },
  ];
  lines($("history"), series.slice(...(known === undefined ? [1, 2] : [])), typeOf(source().event), { height: 360, room });
  $("known-on").value = known ?? "now";
}

async function chooseKey() {
  vintages = (await ask(`DISTINCT ${quoted(source().known)} AS known`)).map((own) => own.known).filter((own) => own !== null);
  if (!vintages.length || !$("value").value) return $("history").replaceChildren("There is nothing to draw.");
  [room, latest] = await Promise.all([points(), points(end())]);
  $("known").max = vintages.length;
  $("known").value = vintages.length;
  await draw();
}

async function chooseSource() {
  const { name, known, event } = source(), roles = [known, event, ...keyColumns()];
  ({ columns } = await query(`FROM ${quoted(name)} LIMIT 0`));
  const selected = keyColumns().map((own, place) => `${quoted(own)}::VARCHAR AS k${place}`);
  keys = selected.length ? (await query(`SELECT DISTINCT ${selected} FROM ${quoted(name)} ORDER BY ALL LIMIT ${MOST_KEYS}`)).rows : [];
  offer("key", keys.map((own) => Object.values(own).map(String).join(", ")));
  offer("value", columns.filter((own) => isNumber(own.type) && !roles.includes(own.name)).map((own) => own.name));
  $("key-label").hidden = !selected.length;
  await chooseKey();
}

// `attempt` runs some work and shows its error. One runs at a time, and a drag draws only where it is.
export function revisions(attempt) {
  let queue = Promise.resolve(), isPending = false;
  const next = (work) => (queue = queue.then(() => attempt(work)));
  $("source").onchange = () => next(chooseSource);
  $("key").onchange = $("value").onchange = () => next(chooseKey);
  $("known").oninput = () => {
    if (!isPending) next(() => ((isPending = false), draw()));
    isPending = true;
  };
  return () => next(async () => {
    const all = "FROM system.sources UNION ALL SELECT table_name, key, known, event FROM system.tables";
    const chosen = $("source").value;
    sources = (await query(`FROM (${all}) WHERE known <> event ORDER BY name`)).rows;
    offer("source", sources.map((own) => own.name));
    $("source").selectedIndex = Math.max(0, sources.findIndex((own) => own.name === chosen));
    $("no-revisions").hidden = !($("has-revisions").hidden = !sources.length);
    if (sources.length) await chooseSource();
  });
}
