// Renders openapi.json: each route with an example, then each body as a table.
import { byId, element } from "./dom.js";

const BOUNDS = {
  minimum: "≥",
  exclusiveMinimum: ">",
  maximum: "≤",
  exclusiveMaximum: "<",
  maxLength: "length ≤",
  maxItems: "items ≤",
  maxProperties: "entries ≤",
};

function typeOf(schema) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").pop();
    return [element("a", { href: `#${name}` }, name)];
  }
  if (schema.anyOf) {
    const kinds = schema.anyOf.filter((kind) => kind.type !== "null").map(typeOf);
    return kinds.flatMap((kind, n) => (n ? [" | ", ...kind] : kind));
  }
  const values = "const" in schema ? [schema.const] : schema.enum;
  if (values) return [values.map((value) => JSON.stringify(value)).join(" | ")];
  const bounds = Object.entries(BOUNDS)
    .filter(([key]) => key in schema && Math.abs(schema[key]) < 2 ** 31)
    .map(([key, sign]) => `${sign} ${schema[key]}`);
  const kind = schema.items ? ["[", ...typeOf(schema.items), "]"] : [[schema.type].flat().join(" | ")];
  return bounds.length ? [...kind, ` (${bounds.join(", ")})`] : kind;
}

function table(heads, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((c) => element(tag, {}, ...[c].flat())));
  return element("table", {}, row("th", heads), ...rows.map((cells) => row("td", cells)));
}

const LINE_CHARACTERS = 90;

/** JSON with each object on one line, if it fits there. */
function compact(value, indent = "") {
  const line = JSON.stringify(value, null, 1).replace(/([[{])\n *|\n *([\]}])/g, "$1$2").replace(/\n */g, " ");
  if (typeof value !== "object" || indent.length + line.length <= LINE_CHARACTERS) return line;
  const [inner, isList] = [`${indent}  `, Array.isArray(value)];
  const items = Object.entries(value).map(([key, item]) => `${inner}${isList ? "" : `"${key}": `}${compact(item, inner)}`);
  return `${isList ? "[" : "{"}\n${items.join(",\n")}\n${indent}${isList ? "]" : "}"}`;
}

const shown = (value) => (typeof value === "string" ? value : compact(value));

function curl(path, operation, request) {
  const url = new URL(`.${path.replace("{name}", "NAME")}`, location.href);
  const scheme = api.components.securitySchemes[Object.keys(operation.security[0] ?? {})[0]];
  const words = [`curl ${url}`];
  if (scheme) words.push(scheme.name ? `-H "${scheme.name}: $KEY"` : '-H "Authorization: Bearer $KEY"');
  if (request) words.push('-H "Content-Type: application/json"', `-d '${shown(request.example)}'`);
  return words.join(" \\\n  ");
}

function route(path, method, operation) {
  const request = operation.requestBody?.content["application/json"];
  const reply = Object.values(operation.responses[200].content).find((content) => content.example);
  const title = [element("code", {}, `${method.toUpperCase()} ${path}`), element("span", {}, operation.description)];
  const key = operation.security.length ? "The key is needed only if the server has --api-keys." : "It needs no key.";
  return element(
    "details",
    { className: "route", open: path === "/v1/chat/completions" },
    element("summary", {}, ...title),
    element("p", {}, ...(request ? ["Its body is a ", ...typeOf(request.schema), ". "] : []), key),
    element("h3", {}, "Request"),
    element("pre", {}, curl(path, operation, request)),
    element("h3", {}, "Reply"),
    element("pre", {}, shown(reply.example)),
  );
}

function routes(paths) {
  const sections = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => route(path, method, operation)),
  );
  return [element("h2", {}, "Routes"), ...sections];
}

function body([name, schema]) {
  const rows = Object.entries(schema.properties).map(([field, kind]) => {
    const plain = "default" in kind && typeof kind.default !== "object";
    const fallback = schema.required?.includes(field) ? "required" : plain ? JSON.stringify(kind.default) : "";
    return [element("code", {}, field), typeOf(kind), fallback, kind.description ?? ""];
  });
  return [element("h2", { id: name }, name), table(["Field", "Type", "Default", "Notes"], rows)];
}

const api = await (await fetch("openapi.json")).json();
const schemas = Object.entries(api.components.schemas);
schemas.sort(([a], [b]) => b.endsWith("Request") - a.endsWith("Request"));
byId("version").textContent = api.info.version;
byId("reference").append(...routes(api.paths), ...schemas.flatMap(body));
