// A chat over the public API, with nothing that another client could not ask for.
import { byId, element } from "./dom.js";

let history = [];
// The pictures of the next message, each as { url, figure }.
let attached = [];
let running = null;

async function call(path, options = {}) {
  const key = byId("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) byId("key-label").hidden = false;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered HTTP ${response.status}.`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const blocks = (rest + part.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection closed before the answer ended.");
}

async function showModel() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    byId("model").textContent = `${model.id} · ${model.max_model_len} tokens`;
  } catch (error) {
    byId("model").textContent = error.message;
  }
}

async function attach(files) {
  for (const file of [...files]) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => (reader.onloadend = resolve));
    if (reader.error) {
      byId("problem").textContent = `${file.name} cannot be read.`;
      continue;
    }
    const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}` }, "×");
    const frame = element("div", { className: "frame" }, element("img", { src: reader.result, alt: file.name }));
    const figure = element("figure", {}, frame, remove);
    remove.onclick = () => {
      attached = attached.filter((picture) => picture.figure !== figure);
      figure.remove();
    };
    attached.push({ url: reader.result, figure });
    byId("attached").append(figure);
  }
}

function drawGrids({ image_grids: grids = [], image_sizes: sizes }) {
  byId("turns").querySelectorAll("figure").forEach((figure, index) => {
    if (!grids[index]) return;
    const { columns, rows } = grids[index];
    const cells = Array.from({ length: columns * rows }, () => element("i"));
    const grid = element("div", { className: "grid" }, ...cells);
    grid.style.gridTemplateColumns = `repeat(${columns}, 1fr)`;
    figure.querySelectorAll(".grid, figcaption").forEach((old) => old.remove());
    figure.firstChild.append(grid);
    const { width, height } = sizes[index];
    const caption = cells.length > 1 ? `${columns} × ${rows} tiles` : `${width} × ${height} pixels`;
    figure.append(element("figcaption", {}, caption));
  });
}

function facts(usage, timing, firstMs, restMs) {
  const { cached_tokens, image_tokens = 0 } = usage.prompt_tokens_details;
  const stages = [...timing.matchAll(/(\w+);dur=([\d.]+)/g)].map(([, name, ms]) => `${name} ${Math.round(ms)}`);
  const count = usage.completion_tokens;
  const speed = count > 1 && restMs > 0 ? `, ${Math.round((1000 * (count - 1)) / restMs)} a second` : "";
  return [
    `Prompt: ${usage.prompt_tokens} tokens, ${image_tokens} of images, ${cached_tokens} cached`,
    `Answer: ${count} tokens${speed}`,
    `First token: ${Math.round(firstMs)} ms (${stages.join(", ")})`,
  ];
}

async function streamAnswer(messages, thinking, text, note, signal) {
  const fields = [...new FormData(byId("composer"))].filter(([, value]) => value !== "");
  const settings = Object.fromEntries(fields.map(([name, value]) => [name, Number(value)]));
  const body = JSON.stringify({ messages, stream: true, stream_options: { include_usage: true }, ...settings });
  const began = performance.now();
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const first = performance.now();
  const turns = byId("turns");
  for await (const { choices: [choice], usage } of events(response)) {
    const following = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 60;
    if (choice?.delta.reasoning_content) {
      thinking.hidden = false;
      thinking.append(choice.delta.reasoning_content);
    }
    text.append(choice?.delta.content ?? "");
    if (choice?.finish_reason === "length") note("Cut off at the token limit");
    if (usage) {
      const timing = response.headers.get("Server-Timing") ?? "";
      facts(usage, timing, first - began, performance.now() - first).forEach(note);
      drawGrids(usage.prompt_tokens_details);
    }
    if (following) turns.scrollTop = turns.scrollHeight;
  }
}

async function send() {
  const [question, pictures, chat] = [byId("text").value, attached, history];
  if (running || !(question.trim() || pictures.length)) return;
  const content = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  const message = { role: "user", content: [...content, { type: "text", text: question }] };
  const figures = pictures.map(({ figure }) => figure);
  const [text, footer] = [element("p"), element("footer")];
  const thinking = element("details", { hidden: true, open: true }, element("summary", {}, "Thinking"));
  const note = (fact) => footer.append(element("span", {}, fact));
  const shown = [
    element("article", { className: "user" }, element("div", { className: "pictures" }, ...figures), element("p", {}, question)),
    element("article", { className: "assistant" }, thinking, text, footer),
  ];
  byId("turns").append(...shown);
  shown[1].scrollIntoView();
  byId("text").value = byId("problem").textContent = "";
  attached = [];
  setRunning(new AbortController());
  try {
    await streamAnswer([...chat, message], thinking, text, note, running.signal);
  } catch (error) {
    if (error.name === "AbortError") {
      note("Stopped");
    } else if (text.textContent || !thinking.hidden) {
      footer.before(element("p", { className: "error" }, error.message));
    } else {
      // Nothing was answered, so the message goes back to be mended.
      shown.forEach((turn) => turn.remove());
      byId("attached").prepend(...figures);
      attached.unshift(...pictures);
      byId("text").value ||= question;
      byId("problem").textContent = error.message;
      return;
    }
  } finally {
    setRunning(null);
  }
  chat.push(message, { role: "assistant", content: text.textContent });
  showModel();
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
byId("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = () => running?.abort();
byId("clear").onclick = () => {
  running?.abort();
  history = [];
  byId("turns").replaceChildren();
};
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach(target.files);
  target.value = "";
};
byId("key").onchange = showModel;
document.addEventListener("paste", (event) => attach(event.clipboardData.files));
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
  attach(event.dataTransfer.files);
});
showModel();
