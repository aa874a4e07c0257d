// Calling the server, and putting what it says on the page. Text only ever goes into text nodes.

export const $ = (id) => document.getElementById(id);
export const quoted = (name) => `"${name.replaceAll('"', '""')}"`;
export const isNumber = (type) => /^(U?(TINY|SMALL|BIG)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\))$/.test(type);
export const isTime = (type) => /^(DATE|TIMESTAMP[A-Z_ ]*)$/.test(type);
export const count = (number, noun) => `${Number(number).toLocaleString("en")} ${noun}${Number(number) === 1 ? "" : "s"}`;

// A result is cut off after so many characters, and a grid after so many rows.
const MOST_TEXT = 4_000_000;
const MOST_ROWS = 1_000;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child !== null && child !== false && child !== undefined));
  return element;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// A number that a double would change stays as it was written.
const exact = (_, value, context) =>
  typeof value === "number" && context?.source.length > 15 && String(value) !== context.source ? context.source : value;

// The rows of a result that has been cut short, up to the last whole one.
function firstRows(text) {
  for (let end = text.lastIndexOf("},{"); end > 0; end = text.lastIndexOf("},{", end - 1)) {
    try {
      return { ...JSON.parse(text.slice(0, end) + "}]}", exact), isCut: true };
    } catch {
      // That was inside a value.
    }
  }
  throw new Error("the first row is too large to show");
}

export async function post(route, body, signal) {
  const token = sessionStorage.getItem("token");
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(route, { method: "POST", headers, body: JSON.stringify(body), signal });
  $("sign-in").hidden = response.status !== 401;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  try {
    for (let part; !(part = await reader.read()).done; ) {
      if ((text += part.value).length > MOST_TEXT) return reader.cancel().then(() => firstRows(text));
    }
  } catch (cause) {
    if (!text.includes('\n{"error"')) throw cause;
    text = text.slice(text.lastIndexOf('\n{"error"'));
  }
  const found = JSON.parse(text, exact);
  if (found.error) throw Object.assign(new Error(found.error.message), found.error);
  return found;
}

export const query = (sql, params, signal) => post("v1/query", { sql, params }, signal);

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
  const cell = (value, type) => {
    if (value === null) return html("td", { class: `faint ${side(type)}` }, "null");
    const text = typeof value === "object" ? JSON.stringify(value) : String(value);
    return html("td", { class: side(type), ...(text.length > 60 && { title: text }) }, text);
  };
  const head = columns.map(({ name, type }) => html("th", { class: side(type) }, name, html("small", {}, type)));
  const line = (row) => html("tr", {}, columns.map(({ name, type }) => cell(row[name], type)), extra && html("td", {}, extra(row)));
  const table = html("table", {}, html("thead", {}, html("tr", {}, head, extra && html("th"))), html("tbody", {}, rows.slice(0, MOST_ROWS).map(line)));
  const rest = rows.length > MOST_ROWS && html("p", { class: "faint" }, `The first ${count(MOST_ROWS, "row")} are shown.`);
  return html("div", {}, html("div", { class: "grid" }, table), rest);
}
