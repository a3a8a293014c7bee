// Renders openapi.json: the routes, then each body as a table.
import { byId, element } from "./dom.js";

const BOUNDS = {
  minimum: "≥",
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

function routes(paths) {
  const rows = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => {
      const body = operation.requestBody?.content["application/json"].schema;
      const route = element("code", {}, `${method.toUpperCase()} ${path}`);
      return [route, body ? typeOf(body) : "", operation.description ?? ""];
    }),
  );
  return [element("h2", {}, "Routes"), table(["Route", "Body", "Answer"], rows)];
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
