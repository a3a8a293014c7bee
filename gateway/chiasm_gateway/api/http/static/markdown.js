// Renders an answer's Markdown, and the HTML tables that OCR models write.
// Every node is built here, so no text can bring markup of its own, or make the browser load anything.
import { element } from "./dom.js";

const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/;
const HEADING = /^(#{1,6})\s+(.*)/;
const RULE = /^\s*(-{3,}|\*{3,}|_{3,})\s*$/;
const QUOTE = /^\s*> ?/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])\s+/;
const HTML_TABLE = /^\s*(<html>\s*)?(<body>\s*)?<table[\s>]/i;
const MAX_DEPTH = 8;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[*_`|#~])/,
    /`(?<code>[^`\n]+)`/,
    /\*\*(?<strong>[^\s*](?:[^\n]{0,500}?\S)??)\*\*(?!\*)/,
    /(?<![\w*])\*(?<em>[^\s*](?:[^*\n]*[^\s*])?)\*(?![\w*])/,
    /~~(?<del>[^~\n]+)~~/,
    /(?<!!)\[(?<label>[^[\]\n]+)\]\((?<href>https?:\/\/[^\s()]+)\)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

function inline(text) {
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(INLINE)) {
    const { escaped, code, label, href, ...styles } = match.groups;
    const [tag, styled] = Object.entries(styles).find(([, value]) => value) ?? [];
    nodes.push(text.slice(done, match.index));
    if (tag) nodes.push(element(tag, {}, ...inline(styled)));
    else if (href) nodes.push(element("a", { href, title: href, rel: "noreferrer", target: "_blank" }, label));
    else nodes.push(escaped ?? element("code", {}, code));
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)];
}

const cellsOf = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
const isRuler = (line = "") => line.includes("|") && cellsOf(line).every((cell) => /^:?-+:?$/.test(cell));
const scrolling = (rows) => element("div", { className: "scrolls" }, element("table", {}, ...rows));

function pipeTable([head, ruler, ...body]) {
  const sides = cellsOf(ruler).map((cell) => (!cell.endsWith(":") ? "" : cell.startsWith(":") ? "center" : "right"));
  const row = (tag, line) =>
    element("tr", {}, ...cellsOf(line).map((cell, n) => element(tag, { className: sides[n] ?? "" }, ...inline(cell))));
  return scrolling([row("th", head), ...body.map((line) => row("td", line))]);
}

/** Only the cells' text and spans are taken over. A parsed document runs and loads nothing. */
function htmlTables(source) {
  // The browser would report other attributes as breaches of the page's content policy.
  const bare = source.replace(/<([a-z]\w*)\b([^<>]*)>/gi, (_, name, attributes) =>
    /^br$/i.test(name) ? "\n" : `<${name} ${attributes.match(/(col|row)span=["']?\d+/gi)?.join(" ").replace(/["']/g, "") ?? ""}>`,
  );
  const parsed = new DOMParser().parseFromString(bare, "text/html");
  return [...parsed.body.childNodes].flatMap((node) => {
    if (!node.rows) return element("p", {}, node.textContent.trim());
    const cell = ({ localName, colSpan, rowSpan, textContent }) => element(localName, { colSpan, rowSpan }, textContent.trim());
    const rows = [...node.rows].map((row) => element("tr", {}, ...[...row.cells].map(cell)));
    return [element("p", {}, node.caption?.textContent ?? ""), scrolling(rows)];
  });
}

function list(lines, depth) {
  const [, indent, marker] = lines[0].match(ITEM);
  const items = [];
  for (const line of lines) {
    const found = line.match(ITEM);
    if (found && found[1].length <= indent.length) items.push([line.slice(found[0].length)]);
    else items.at(-1).push(line);
  }
  const children = items.map((item) => element("li", {}, ...blocks(item, depth + 1)));
  const start = parseInt(marker);
  return Number.isNaN(start) ? element("ul", {}, ...children) : element("ol", { start }, ...children);
}

function blocks(lines, depth) {
  const nodes = [];
  const nests = depth < MAX_DEPTH;
  const beginsBlock = (line, next) =>
    [FENCE, HEADING, RULE, HTML_TABLE, QUOTE, ITEM].some((start) => start.test(line)) || isRuler(next);
  let at = 0;
  // Takes the present line, and those after it that belong with it.
  const take = (belongs) => {
    const start = at++;
    while (at < lines.length && belongs(lines[at], lines[at + 1])) at++;
    return lines.slice(start, at);
  };
  while (at < lines.length) {
    const line = lines[at];
    const [fence, heading] = [line.match(FENCE)?.[1], line.match(HEADING)];
    if (!line.trim()) {
      at++;
    } else if (fence) {
      const code = take((next) => !next.trim().startsWith(fence)).slice(1);
      nodes.push(element("pre", {}, code.join("\n")));
      at++;
    } else if (heading || RULE.test(line)) {
      nodes.push(heading ? element(`h${Math.min(6, heading[1].length + 1)}`, {}, ...inline(heading[2])) : element("hr"));
      at++;
    } else if (HTML_TABLE.test(line)) {
      nodes.push(...htmlTables(take(() => !/<\/table>/i.test(lines[at - 1])).join("\n")));
    } else if (isRuler(lines[at + 1])) {
      nodes.push(pipeTable(take((next) => next.includes("|"))));
    } else if (nests && QUOTE.test(line)) {
      const quoted = take((next) => QUOTE.test(next)).map((text) => text.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, ...blocks(quoted, depth + 1)));
    } else if (nests && ITEM.test(line)) {
      nodes.push(list(take((next) => ITEM.test(next) || /^\s+\S/.test(next)), depth));
    } else {
      const text = take((next, after) => next.trim() && !beginsBlock(next, after)).join("\n");
      nodes.push(element("p", {}, ...inline(text.trim())));
    }
  }
  return nodes;
}

export const renderMarkdown = (text) => blocks(text.split(/\r?\n/), 0);
