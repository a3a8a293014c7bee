import { element } from "./dom.js";

// For each kind of file, the settings that the server's refusal may advise.
const SETTINGS = {
  picture: [],
  document: [
    ["pages", "Pages", { placeholder: "all" }],
    ["dpi", "dpi", { type: "number", min: 1, placeholder: "150" }],
  ],
  video: [
    ["fps", "fps", { type: "number", min: 0, step: "any", placeholder: "auto" }],
    ["max_frames", "Max frames", { type: "number", min: 1, placeholder: "auto" }],
  ],
};

function kindOf({ type, name }) {
  if (/pdf|tiff/.test(type) || /\.(pdf|tiff?)$/i.test(name)) return "document";
  return type.startsWith("video/") || /\.(mp4|m4v|mov|webm|mkv)$/i.test(name) ? "video" : "picture";
}

/** A picture, a document or a video of a message, with its thumbnail. */
export class Attachment {
  /** `url` is the file as a data URL. */
  constructor(file, url, onRemove) {
    Object.assign(this, { url, name: file.name, kind: kindOf(file), inputs: {} });
    const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}`, onclick: onRemove }, "×");
    const labels = SETTINGS[this.kind].map(([name, text, properties]) =>
      element("label", {}, text, (this.inputs[name] = element("input", properties))),
    );
    this.frame = element("div", { className: "frame" }, this.#preview());
    this.figure = element("figure", { title: file.name }, this.frame, remove, ...labels);
  }

  static async read(file, onRemove) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => (reader.onloadend = resolve));
    if (reader.error) throw new Error(`${file.name} cannot be read.`);
    return new Attachment(file, reader.result, onRemove);
  }

  #preview() {
    if (this.kind === "picture") return element("img", { src: this.url, alt: this.name });
    const name = element("div", { className: "file" }, this.name);
    if (this.kind === "document") return name;
    // The server reads more codecs than a browser does.
    const video = element("video", { src: this.url, muted: true, controls: true, ariaLabel: this.name });
    video.onerror = () => video.replaceWith(name);
    return video;
  }

  /** Its part of a chat message. */
  part() {
    const given = Object.entries(this.inputs).filter(([, input]) => input.value !== "");
    const settings = Object.fromEntries(
      given.map(([name, input]) => [name, input.type === "number" ? input.valueAsNumber : input.value]),
    );
    if (this.kind === "document") return { type: "file", file: { file_data: this.url, ...settings } };
    const type = this.kind === "video" ? "video_url" : "image_url";
    return { type, [type]: { url: this.url, ...settings } };
  }

  /** Shows how the model saw it. `seen` has the size and the grid of each image that it became. */
  showAsSeen(seen) {
    const [{ width, height, columns, rows, file, page }] = seen;
    this.size = { width, height };
    this.figure.querySelectorAll(".grid, figcaption").forEach((old) => old.remove());
    let caption = `${width} × ${height} pixels`;
    if (page) {
      caption = `${seen.length} ${seen.length > 1 ? "pages" : "page"}`;
    } else if (file) {
      caption = `${seen.length} time steps of ${caption}`;
    } else if (columns * rows > 1) {
      const grid = element("div", { className: "grid" }, ...Array.from({ length: columns * rows }, () => element("i")));
      grid.style.gridTemplateColumns = `repeat(${columns}, 1fr)`;
      this.frame.append(grid);
      caption = `${columns} × ${rows} tiles`;
    }
    this.figure.append(element("figcaption", {}, caption));
  }
}
