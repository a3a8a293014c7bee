export const byId = (id) => document.getElementById(id);

/** Strings among the children become text nodes, so no text can turn into markup. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}
