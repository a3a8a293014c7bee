// Finds the boxes of a grounding answer, and draws them on its picture.
import { element } from "./dom.js";

// InternVL's tags, and Qwen2-VL's.
const TAGGED =
  /(?:(?:<ref>|<\|object_ref_start\|>)([^<]*)(?:<\/ref>|<\|object_ref_end\|>)\s*)?(?:<box>|<\|box_start\|>)([^<]*)</g;
// The JSON objects of later Qwen models.
const OBJECT = /\{[^{}]*\}/g;
const SCALE = 1000;

const numbersIn = (text) => (text.match(/-?\d+(\.\d+)?/g) ?? []).map(Number);

function* boxesIn(text) {
  for (const [, label = "", coordinates] of text.matchAll(TAGGED)) {
    const numbers = numbersIn(coordinates);
    while (numbers.length >= 4) yield { label, corners: numbers.splice(0, 4), tagged: true };
  }
  for (const [object] of text.matchAll(OBJECT)) {
    const corners = numbersIn(object.match(/"bbox(?:_2d)?"\s*:\s*\[([^\]]*)\]/)?.[1] ?? "");
    const label = object.match(/"(?:label|text_content)"\s*:\s*"([^"]*)"/)?.[1] ?? "";
    if (corners.length === 4) yield { label, corners, tagged: false };
  }
}

/**
 * A figure of the picture with the answer's boxes, or null if it has none.
 * Coordinates run from 0 to 1000, unless `pixels` is the size in which those of JSON count.
 */
export function drawBoxes(answer, picture, pixels) {
  const boxes = [...boxesIn(answer)].map(({ label, corners, tagged }) => {
    const { width, height } = pixels && !tagged ? pixels : { width: SCALE, height: SCALE };
    const percent = corners.map((value, n) => Math.min(100, Math.max(0, (100 * value) / (n % 2 ? height : width))));
    const [left, top, right, bottom] = percent;
    const box = element("div", { className: "box" }, element("span", {}, label));
    Object.assign(box.style, { left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` });
    return box;
  });
  if (!boxes.length) return null;
  const image = element("img", { src: picture.url, alt: `${picture.name}, with ${boxes.length} boxes` });
  return element("figure", { className: "grounded" }, element("div", { className: "frame" }, image, ...boxes));
}
