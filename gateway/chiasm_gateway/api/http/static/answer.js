import { element } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

const secondsSince = (began) => Math.floor((performance.now() - began) / 1000);

/** The assistant's turn on the page, from the wait for its first token to its figures. */
export class Answer {
  text = "";
  #began = performance.now();
  #firstToken;
  #drawing = 0;
  #waiting = element("p", { className: "waiting", ariaLive: "off" });
  #summary = element("summary", { ariaLive: "off" });
  #thinking = element("details", { hidden: true }, this.#summary);
  #body = element("div", { className: "answer" });
  #footer = element("footer");
  #clock = setInterval(() => this.#showTime(), 250);
  node = element("article", { className: "assistant", ariaBusy: "true" }, this.#waiting, this.#thinking, this.#body, this.#footer);

  /** `keepInView` takes a function that makes the turn grow. */
  constructor(keepInView) {
    this.keepInView = keepInView;
    this.#showTime();
  }

  get isEmpty() {
    return !this.text && this.#thinking.hidden;
  }

  add({ content, reasoning_content: reasoning }) {
    this.#firstToken ??= performance.now();
    this.#waiting.remove();
    if (reasoning) {
      this.#thinking.hidden = false;
      this.keepInView(() => this.#thinking.append(reasoning));
    }
    this.#showTime();
    if (!content) return;
    if (!this.text) this.#endThinking();
    this.text += content;
    this.#drawing ||= requestAnimationFrame(() => this.#draw());
  }

  note(fact) {
    this.keepInView(() => this.#footer.append(element("span", {}, fact)));
  }

  append(node) {
    this.keepInView(() => this.#footer.before(node));
  }

  /** `timing` is the header Server-Timing. */
  noteUsage(usage, timing) {
    this.#draw();
    const { cached_tokens, image_tokens = 0 } = usage.prompt_tokens_details;
    const stages = [...timing.matchAll(/(\w+);dur=([\d.]+)/g)].map(([, name, ms]) => `${name} ${Math.round(ms)}`);
    const [count, restMs] = [usage.completion_tokens, performance.now() - this.#firstToken];
    const speed = count > 1 && restMs > 0 ? `, ${Math.round((1000 * (count - 1)) / restMs)} a second` : "";
    this.note(`Prompt: ${usage.prompt_tokens} tokens, ${image_tokens} of images, ${cached_tokens} cached`);
    this.note(`Answer: ${count} tokens${speed}`);
    this.note(`First token: ${Math.round(this.#firstToken - this.#began)} ms (${stages.join(", ")})`);
  }

  end() {
    if (!this.text) this.#endThinking();
    this.#waiting.remove();
    this.#draw();
    this.node.ariaBusy = "false";
  }

  #draw() {
    cancelAnimationFrame(this.#drawing);
    this.#drawing = 0;
    this.keepInView(() => this.#body.replaceChildren(...renderMarkdown(this.text)));
  }

  #showTime() {
    if (!this.#firstToken) this.#waiting.textContent = `Waiting for the first token: ${secondsSince(this.#began)} s`;
    else if (!this.text) this.#summary.textContent = `Thinking: ${secondsSince(this.#firstToken)} s`;
  }

  #endThinking() {
    clearInterval(this.#clock);
    this.#summary.textContent = `Thought for ${secondsSince(this.#firstToken ?? this.#began)} s`;
  }
}
