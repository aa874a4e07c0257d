// The console's pages, and moving between them.

import { chartOf, timeline } from "./charts.js";
import { $, count, described, grid, html, note, post, preview, query, quoted } from "./page.js";
import { revisions } from "./revisions.js";

const REFRESH_MILLIS = 3_000;
const DOUBLE_CLICK_MILLIS = 500;
const CANCEL_RETRY_MILLIS = 100;

async function attempt(work) {
  try {
    await work();
    $("trouble").hidden = true;
  } catch (error) {
    $("trouble").textContent = error.message;
    $("trouble").hidden = false;
  }
}

async function names() {
  const { rows } = await query("FROM system.definitions WHERE kind IN ('table', 'source', 'view') ORDER BY kind, name");
  const show = (name) => {
    if (running) return;
    $("sql").value = `SELECT * FROM ${quoted(name)} LIMIT 100`;
    run();
  };
  const section = ([kind, definitions]) => [html("h2", {}, `${kind}s`), ...definitions.map(({ name }) => html("button", { click: () => show(name) }, name))];
  $("names").replaceChildren(...[...Map.groupBy(rows, (row) => row.kind)].flatMap(section));
}

function verdict({ ok, jobs }) {
  const { time, proof } = jobs.at(-1);
  if (!ok) return note("bad", "May look ahead", jobs.flatMap((job) => job.leaks).flatMap(described));
  const steps = proof.length > 0 && html("details", {}, html("summary", {}, "The proof"), proof.map((step) => html("p", {}, step)));
  return note("good", time ? `Point in time: nothing in a row was known after its ${time}` : "Point in time: it reads nothing that changes", steps);
}

// What a script that has failed or been cancelled leaves behind.
function aftermath({ code, committed }, isWorthSaying) {
  if (!code) return note("bad", "The server's answer was lost", "Any statement may have committed. Look before you run it again.");
  if (!committed?.length) return isWorthSaying ? note("faint", "Nothing was committed") : "";
  const line = ({ statement, sql, row_count }) => `Statement ${statement}${row_count === null ? "" : `, ${count(row_count, "row")}`}: ${sql}`;
  return note("bad", `${count(committed.length, "statement")} committed, and would run again`, committed.map(line));
}

// The editor's script, from Run until its verdict. Another cannot start meanwhile.
let running = null;

// The server is asked to stop, since only its answer says what has committed.
async function cancel() {
  const script = running;
  if (!script || script.isCancelled) return;
  script.isCancelled = true;
  if (script.isAnswered) return script.request.abort();
  $("status").textContent = "Cancelling…";
  try {
    // This can overtake the script.
    while (running === script && !script.isAnswered && !(await post("v1/cancel", { id: script.id })).found) {
      await new Promise((resolve) => setTimeout(resolve, CANCEL_RETRY_MILLIS));
    }
  } catch {
    script.request.abort();
  }
}

async function run() {
  if (running) return;
  const sql = $("sql").value;
  const started = performance.now();
  const script = { id: crypto.getRandomValues(new Uint32Array(4)).join("-"), request: new AbortController(), isAnswered: false, isCancelled: false };
  const { signal } = script.request;
  sessionStorage.setItem("sql", sql);
  running = script;
  for (const id of ["verdict", "chart", "result"]) $(id).replaceChildren();
  $("status").textContent = "Running…";
  $("cancel").hidden = false;
  $("run").ariaDisabled = "true";
  try {
    const result = await preview(sql, script.id, signal);
    script.isAnswered = true;
    const rows = result.isCut ? `More than ${count(result.rows.length, "row")}` : result.row_count === null ? "Done" : count(result.row_count, "row");
    $("status").textContent = `${rows} in ${Math.round(performance.now() - started)} ms`;
    $("result").append(...(result.notices ?? []).map((text) => note("faint", "Note", text)));
    if (!result.columns.length) return await attempt(names);
    $("result").append(grid(result));
    chartOf($("chart"), result);
    const unjudged = (error) => note("faint", "Not checked for look-ahead", described(error));
    const judged = await post("v1/check", { sql }, signal).then(verdict, unjudged);
    if (!signal.aborted) $("verdict").append(judged);
  } catch (error) {
    const isCancelled = script.isCancelled && (error.code === "57014" || signal.aborted);
    $("status").textContent = isCancelled ? "Cancelled" : "";
    if (!isCancelled) $("result").append(note("bad", "Error", described(error)));
    if (!script.isAnswered) $("result").append(aftermath(signal.aborted ? {} : error, isCancelled || /;\s*\S/.test(sql)));
    if (error.committed?.length) await attempt(names);
  } finally {
    running = null;
    $("cancel").hidden = true;
    $("run").ariaDisabled = null;
  }
}

async function tables() {
  const [all, segments] = await Promise.all([query("FROM system.tables"), query("SELECT table_name, tier, rows, min_time, max_time FROM system.segments")]);
  const byTable = Map.groupBy(segments.rows, (segment) => segment.table_name);
  $("page-tables").replaceChildren(...(all.rows.length ? [] : [html("p", { class: "faint" }, "There are no tables yet. CREATE TABLE makes one.")]));
  for (const table of all.rows) {
    const facts = `${count(table.rows, "row")} · ${count(table.segments, "segment")} · ${(table.bytes / 2 ** 20).toFixed(1)} MB`;
    const home = html("div", { class: "faint" }, table.time_column ? "It has no rows." : "It has no time, so nothing moves.");
    $("page-tables").append(html("h2", {}, table.table_name, html("span", { class: "faint" }, facts)), home);
    if (table.time_column && Number(table.rows)) timeline(home, byTable.get(table.table_name) ?? [], table.boundary);
  }
}

async function activity() {
  const recent = "FROM system.tasks ORDER BY finished DESC NULLS FIRST LIMIT 200";
  const [pipelines, tasks] = await Promise.all([query("FROM system.pipelines"), query(recent)]);
  const button = ({ name, state }) => {
    const verb = state === "paused" ? "Resume" : "Pause";
    return html("button", { class: "plain", click: () => attempt(() => query(`${verb} PIPELINE ${quoted(name)}`).then(activity)) }, verb);
  };
  for (const [id, result, extra] of [["pipelines", pipelines, button], ["tasks", tasks]]) {
    const scrolled = $(id).querySelector(".grid") ?? {};
    const place = [scrolled.scrollLeft ?? 0, scrolled.scrollTop ?? 0];
    $(id).replaceChildren(result.rows.length ? grid(result, extra) : html("p", { class: "faint" }, "There are none."));
    $(id).querySelector(".grid")?.scrollTo(...place);
  }
}

const showRevisions = revisions(attempt);
const pages = { query: () => attempt(names), tables: () => attempt(tables), revisions: showRevisions, activity: () => attempt(activity) };
const page = () => Object.keys(pages).find((name) => location.hash === `#${name}`) ?? "query";

function open() {
  for (const name of Object.keys(pages)) $(`page-${name}`).hidden = name !== page();
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${page()}` ? "page" : null;
  pages[page()]();
}

$("sql").value = sessionStorage.getItem("sql") ?? "";
// A quick script ends before the second click of a double click, or before a held key repeats.
let lastClick = -Infinity;
$("sql").onkeydown = (event) => void (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat && run());
$("run").onkeydown = (event) => void (event.key === "Enter" && event.repeat && event.preventDefault());
$("run").onclick = (event) => {
  const isRepeat = event.detail > 1 || (event.timeStamp - lastClick < DOUBLE_CLICK_MILLIS && $("sql").value === sessionStorage.getItem("sql"));
  lastClick = event.timeStamp;
  if (!isRepeat) run();
};
$("cancel").onclick = cancel;
$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.trim());
  open();
};
addEventListener("hashchange", open);
setInterval(() => !document.hidden && $("sign-in").hidden && ["tables", "activity"].includes(page()) && open(), REFRESH_MILLIS);
open();
