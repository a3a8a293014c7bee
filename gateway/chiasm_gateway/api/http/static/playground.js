// A chat over the public API, with nothing that another client could not ask for.
import { Answer } from "./answer.js";
import { Attachment } from "./attachment.js";
import { drawBoxes } from "./boxes.js";
import { call, events } from "./client.js";
import { byId, element } from "./dom.js";

// Each turn as { message, files }.
let history = [];
// The files of the next message.
let attached = [];
let running = null;
let modelType = "";

const focusText = () => byId("text").focus();

async function request(path, options) {
  try {
    return await call(path, byId("key").value.trim(), options);
  } catch (error) {
    if (error.status === 401) byId("key-label").hidden = false;
    throw error;
  }
}

async function showModel() {
  try {
    const [model, ...others] = (await (await request("v1/models")).json()).data;
    const choices = [model, ...others.filter(({ parent }) => parent)].map(({ id }) => id);
    const chosen = byId("models").value;
    byId("models").replaceChildren(...choices.map((id) => element("option", { value: id, selected: id === chosen }, id)));
    byId("models-label").hidden = choices.length < 2;
    byId("model").textContent = `${model.id} · ${model.max_model_len} tokens`;
    modelType = model.model_type;
  } catch (error) {
    byId("model").textContent = error.message;
  }
}

async function attach(files) {
  for (const file of [...files]) {
    try {
      const attachment = await Attachment.read(file, () => {
        attached = attached.filter((other) => other !== attachment);
        attachment.figure.remove();
        clearProblem();
        focusText();
      });
      attached.push(attachment);
      byId("attached").append(attachment.figure);
      focusText();
    } catch (error) {
      byId("problem").textContent = error.message;
    }
  }
}

function clearProblem() {
  byId("problem").textContent = "";
  document.querySelectorAll(".blamed").forEach((figure) => figure.classList.remove("blamed"));
}

/** The server counts the files of the whole chat. This marks the one it means, and uses its name. */
function pointAtFile(message, files) {
  return message.replace(/(?<=^|tokens\. )(?:Image|File|Video) (\d+)(?=:)/, (subject, number) => {
    const file = files[number - 1];
    file?.figure.classList.add("blamed");
    file?.figure.scrollIntoView({ block: "nearest" });
    return file ? `${subject} (${file.name})` : subject;
  });
}

/** A picture is one image of the usage. A document or a video is several, which name their file. */
function showAsSeen(files, { image_sizes: sizes = [], image_grids: grids }) {
  const seen = files.map(() => []);
  let number = 0;
  sizes.forEach((size, n) => seen[(number = size.file ?? number + 1) - 1].push({ ...size, ...grids[n] }));
  files.forEach((file, n) => file.showAsSeen(seen[n]));
}

/** Boxes name no picture, so they are drawn only if the latest files are a single one. */
function showBoxes(answer, turns) {
  const [picture, ...others] = turns.findLast(({ files }) => files.length)?.files ?? [];
  if (picture?.kind !== "picture" || others.length) return;
  const figure = drawBoxes(answer.text, picture, modelType === "qwen2_5_vl" ? picture.size : null);
  if (figure) answer.append(figure);
}

function keepInView(grow) {
  const turns = byId("turns");
  const following = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 60;
  grow();
  if (following) turns.scrollTop = turns.scrollHeight;
}

async function streamAnswer(turns, answer, signal) {
  const fields = [...new FormData(byId("composer"))].filter(([, value]) => value !== "");
  const body = JSON.stringify({
    model: byId("models").value || null,
    messages: turns.map(({ message }) => message),
    stream: true,
    stream_options: { include_usage: true },
    skip_special_tokens: false,
    ...Object.fromEntries(fields.map(([name, value]) => [name, Number(value)])),
  });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  for await (const { choices: [choice], usage } of events(response)) {
    if (choice) answer.add(choice.delta);
    if (choice?.finish_reason === "length") answer.note("Cut off at the token limit");
    if (usage) {
      showAsSeen(turns.flatMap(({ files }) => files), usage.prompt_tokens_details);
      showBoxes(answer, turns);
      answer.noteUsage(usage, response.headers.get("Server-Timing") ?? "");
    }
  }
}

async function send() {
  const [question, files, chat] = [byId("text").value, attached, history];
  focusText();
  if (running || !(question.trim() || files.length)) return;
  const content = [...files.map((file) => file.part()), { type: "text", text: question }];
  const turn = { message: { role: "user", content }, files };
  const figures = files.map(({ figure }) => figure);
  const asked = element("article", { className: "user" }, element("div", { className: "pictures" }, ...figures), element("p", {}, question));
  const answer = new Answer(keepInView);
  byId("turns").append(asked, answer.node);
  answer.node.scrollIntoView();
  byId("text").value = "";
  attached = [];
  clearProblem();
  setRunning(new AbortController());
  try {
    await streamAnswer([...chat, turn], answer, running.signal);
  } catch (error) {
    if (error.name === "AbortError") {
      answer.note("Stopped");
    } else if (!answer.isEmpty) {
      answer.append(element("p", { className: "error" }, error.message));
    } else {
      // Nothing was answered, so the message goes back to be mended.
      asked.remove();
      answer.node.remove();
      byId("attached").prepend(...figures);
      attached.unshift(...files);
      byId("text").value ||= question;
      byId("problem").textContent = pointAtFile(error.message, [...chat, turn].flatMap((earlier) => earlier.files));
      return;
    }
  } finally {
    answer.end();
    setRunning(null);
  }
  chat.push(turn, { message: { role: "assistant", content: answer.text }, files: [] });
  showModel();
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement === byId("stop")) focusText();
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
byId("stop").onclick = () => {
  running?.abort();
  focusText();
};
byId("clear").onclick = () => {
  running?.abort();
  history = [];
  byId("turns").replaceChildren();
  clearProblem();
  focusText();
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
