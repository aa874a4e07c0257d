// Calling the server, and putting what it says on the page. Text only ever goes into text nodes.

export const $ = (id) => document.getElementById(id);
export const quoted = (name) => `"${name.replaceAll('"', '""')}"`;
export const isNumber = (type) => /^(U?(TINY|SMALL|BIG)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\))$/.test(type);
export const isTime = (type) => /^(DATE|TIMESTAMP[A-Z_ ]*)$/.test(type);
export const count = (number, noun) => `${Number(number).toLocaleString("en")} ${noun}${Number(number) === 1 ? "" : "s"}`;

// The editor's result is cut off after so many characters, and a grid after so many rows.
const MOST_TEXT = 4_000_000;
const MOST_ROWS = 1_000;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child !== null && child !== false && child !== undefined) element.append(child);
  return element;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// The rows of a result that has been cut short, up to the last whole one.
function firstRows(text) {
  for (let end = text.lastIndexOf("},{"); end > 0; end = text.lastIndexOf("},{", end - 1)) {
    try {
      return { ...JSON.parse(text.slice(0, end) + "}]}"), isCut: true };
    } catch {
      // That was inside a value.
    }
  }
  throw new Error("the first row is too large to show");
}

export async function post(route, body, signal, mostText = Infinity) {
  const token = sessionStorage.getItem("token");
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(route, { method: "POST", headers, body: JSON.stringify(body), signal });
  $("sign-in").hidden = response.status !== 401;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  try {
    for (let part; !(part = await reader.read()).done; ) {
      if ((text += part.value).length > mostText) return reader.cancel().then(() => firstRows(text));
    }
  } catch (cause) {
    if (!text.includes('\n{"error"')) throw cause;
    text = text.slice(text.lastIndexOf('\n{"error"'));
  }
  signal?.throwIfAborted();
  const found = JSON.parse(text);
  if (found.error) throw Object.assign(new Error(found.error.message), found.error);
  return found;
}

// Each value comes as the text that the command line prints, or as null. JSON's numbers have no NaN, and lose digits.
export const query = (sql, params, signal) => post("v1/query", { sql, params, as_text: true }, signal);

// The same, but a long result ends early, and then `isCut` is true. `v1/cancel` takes the `id`.
export const preview = (sql, id, signal) => post("v1/query", { sql, id, as_text: true }, signal, MOST_TEXT);

export function note(kind, title, ...lines) {
  return html("div", { class: `note ${kind}` }, html("b", {}, title), lines.flat().filter(Boolean).map((line) => html("p", {}, line)));
}

export function described({ message, line, column, sql, help }) {
  const place = sql && html("span", {}, `line ${line}, column ${column}: `, html("code", {}, sql));
  return [message, place, help && `help: ${help}`];
}

// `extra` may give each row one more cell.
export function grid({ columns, rows }, extra) {
  const side = (type) => (isNumber(type) ? "number" : "");
  const cell = (text, type) => {
    if (text === null) return html("td", { class: `faint ${side(type)}` }, "null");
    return html("td", { class: side(type), ...(text.length > 60 && { title: text }) }, text);
  };
  const head = columns.map(({ name, type }) => html("th", { class: side(type) }, name, html("small", {}, type)));
  const line = (row) => html("tr", {}, columns.map(({ name, type }) => cell(row[name], type)), extra && html("td", {}, extra(row)));
  const table = html("table", {}, html("thead", {}, html("tr", {}, head, extra && html("th"))), html("tbody", {}, rows.slice(0, MOST_ROWS).map(line)));
  const rest = rows.length > MOST_ROWS && html("p", { class: "faint" }, `The first ${count(MOST_ROWS, "row")} are shown.`);
  return html("div", {}, html("div", { class: "grid" }, table), rest);
}
