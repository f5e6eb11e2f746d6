// The chat box: one conversation with one checkpoint, through the server's OpenAI API. It is built with
// element() and get() of page.js. The model's text enters the document only as text nodes, never as markup.
"use strict";

const FOLLOW_MARGIN_PX = 40; // the conversation scrolls along with a reply while it is this near to its end
const DRAW_PAUSE_MS = 30; // the least time between two drawings of a reply
const DRAW_SHARE = 0.2; // and the largest share of the time that they may take
const IMAGE_TYPES = ["image/png", "image/jpeg"];

// Returns whether a key goes to an input method, as the Enter that confirms a Japanese word does. Safari has ended the
// composition by then, and shows it only by the key code 229.
const isForInputMethod = (event) => event.isComposing || event.keyCode === 229;

const readAsDataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

// Returns the content of a message with these <img> elements, whose sources are data URLs. The browser takes a file's
// type from its name, which is often wrong, so the server is left to find the format.
function contentOf(text, images) {
  const untyped = (url) => url.replace(/^data:[^;]*/, "data:image");
  const parts = images.map(({ src }) => ({ type: "image_url", image_url: { url: untyped(src) } }));
  return parts.length ? [...parts, { type: "text", text }] : text;
}

// Yields the text of each server-sent event.
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [unfinished, data] = ["", []];
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unfinished + piece.value).split(/\r?\n/);
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) data.push(line.replace(/^data: ?/, ""));
      else if (line === "" && data.length) yield data.splice(0).join("\n");
    }
  }
}

// Yields the choice of each chunk of a reply. A stream that ends without "[DONE]" has failed.
async function* streamReply(model, messages, signal) {
  const response = await fetch("v1/chat/completions", {
    method: "POST",
    headers: { "X-API-Key": sessionStorage.apiKey, "Content-Type": "application/json" },
    body: JSON.stringify({ model, messages, stream: true }),
    signal,
  });
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered with the status ${response.status}.`);
  }
  for await (const event of readEvents(response)) {
    if (event === "[DONE]") return;
    const { error, choices } = JSON.parse(event);
    if (error) throw new Error(error.message);
    if (choices[0]) yield choices[0];
  }
  throw new Error("The reply broke off.");
}

// A message and its reply, which it adds to `log`, the conversation's element.
class Exchange {
  reasoning = ""; // as far as they have arrived
  answer = "";
  shown = { reasoning: new Text(), answer: new Text() };
  drawTimer = null;
  drawPause = DRAW_PAUSE_MS;

  constructor(log, text, images) {
    const paragraph = (name, ...children) => element("p", { class: name, dir: "auto" }, ...children);
    const question = paragraph("question", ...images.map((image) => image.cloneNode()), text);
    const reasoning = paragraph("reasoning", this.shown.reasoning);
    this.log = log;
    this.details = element("details", { open: "", hidden: "" }, element("summary", {}, "Reasoning"), reasoning);
    this.node = element("div", {}, question, this.details, paragraph("answer", this.shown.answer));
    log.append(this.node);
    log.scrollTop = log.scrollHeight;
  }

  // Laying out a long reply again for each token would freeze the page, so the tokens are drawn in batches.
  add(delta) {
    this.reasoning += delta.reasoning_content ?? "";
    this.answer += delta.content ?? "";
    this.drawTimer ??= setTimeout(() => this.draw(), this.drawPause);
  }

  // Shows what has arrived, and then the notes. The end stays in view, unless the user has scrolled away.
  draw(...notes) {
    const [{ log }, start] = [this, performance.now()];
    const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_MARGIN_PX;
    for (const [part, text] of Object.entries(this.shown)) text.appendData(this[part].slice(text.length));
    this.details.hidden = !this.reasoning;
    this.node.append(...notes);
    const end = log.scrollHeight; // reading this makes the browser lay the text out, which is what takes time
    if (wasAtEnd) log.scrollTop = end;
    clearTimeout(this.drawTimer);
    this.drawTimer = null;
    this.drawPause = Math.max(DRAW_PAUSE_MS, (performance.now() - start) / DRAW_SHARE);
  }
}

// `button` opens and closes `row`, a table row. Both live as long as the box, so a refresh of the page leaves them be.
class ChatBox {
  messages = []; // as the server is sent them
  request = null; // the AbortController of the reply in progress

  constructor(path, columns) {
    this.path = path;
    this.button = element("button", { "aria-expanded": "false" }, "Chat");
    this.log = element("div", { role: "log", "aria-label": "Conversation", tabindex: 0 });
    const placeholder = "Enter sends, Shift+Enter begins a new line, and Esc stops a reply";
    this.input = element("textarea", { "aria-label": "Message", placeholder, rows: 2, dir: "auto" });
    this.sendButton = element("button", {}, "Send");
    this.stopButton = element("button", { disabled: "" }, "Stop");
    const restartButton = element("button", {}, "Start again");
    const picker = element("input", { type: "file", accept: IMAGE_TYPES.join(), multiple: "", hidden: "" });
    this.imageButton = element("button", { hidden: "" }, "Add an image");
    this.attachments = element("div", { class: "attachments" }); // a button for each image of the next message
    const buttons = [this.sendButton, this.stopButton, restartButton, this.imageButton];
    const controls = element("div", { class: "controls" }, this.input, ...buttons, picker);
    const box = element("section", { "aria-label": `Chat with ${path}` }, this.log, this.attachments, controls);
    this.row = element("tr", { class: "chat", hidden: "" }, element("td", { colspan: columns }, box));

    this.button.onclick = () => this.setOpen(!this.isOpen);
    this.sendButton.onclick = () => this.send();
    this.stopButton.onclick = () => this.stop();
    restartButton.onclick = () => this.restart();
    this.imageButton.onclick = () => picker.click();
    picker.onchange = () => {
      this.attach([...picker.files]);
      picker.value = ""; // so that the same file can be chosen again
    };
    // An office program copies a picture of the selection beside its text, and then the text is what the user means.
    this.input.onpaste = (event) => {
      const { files, types } = event.clipboardData;
      if (this.imageButton.hidden || !files.length || types.includes("text/rtf")) return;
      event.preventDefault();
      this.attach([...files]);
    };
    this.input.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || isForInputMethod(event)) return;
      event.preventDefault();
      this.send();
    };
    box.onkeydown = (event) => {
      if (event.key !== "Escape" || isForInputMethod(event)) return;
      if (this.request) this.stop();
      else this.setOpen(false);
    };
  }

  get isOpen() {
    return !this.row.hidden;
  }

  setOpen(open) {
    if (!open) this.stop();
    this.row.hidden = !open;
    this.button.setAttribute("aria-expanded", open);
    (open ? this.input : this.button).focus();
    if (open) this.offerImages();
  }

  // If the server cannot say whether the model takes images, the box stays as it is.
  async offerImages() {
    const model = await get(`v1/models/${encodeURIComponent(this.path)}`).catch(() => null);
    if (model) this.imageButton.hidden = !model.capabilities.image_input.supported;
  }

  async attach(files) {
    for (const file of files) {
      const src = IMAGE_TYPES.includes(file.type) && (await readAsDataUrl(file).catch(() => null));
      if (!src) {
        this.log.append(element("p", { class: "note", role: "alert" }, `${file.name} cannot be read as PNG or JPEG.`));
        continue;
      }
      const label = `Remove ${file.name}`;
      const button = element("button", { "aria-label": label, title: label }, element("img", { src, alt: file.name }));
      button.onclick = () => {
        button.remove();
        this.input.focus();
      };
      this.attachments.append(button);
    }
    this.input.focus();
  }

  // Hanging up makes the server cancel the sample.
  stop() {
    this.request?.abort();
  }

  restart() {
    this.stop();
    this.messages = [];
    this.log.replaceChildren();
    this.attachments.replaceChildren();
    this.input.focus();
  }

  setRequest(request) {
    this.request = request;
    const [usable, unusable] = request ? [this.stopButton, this.sendButton] : [this.sendButton, this.stopButton];
    if (document.activeElement === unusable) this.input.focus(); // a disabled button would lose the focus
    [usable.disabled, unusable.disabled] = [false, true];
    this.log.setAttribute("aria-busy", Boolean(request));
  }

  // After a failure, or a stop before any of the answer, the conversation is as it was, and the message is put back.
  async send() {
    const [text, attached] = [this.input.value, [...this.attachments.children]];
    if (this.request || !(text.trim() || attached.length)) return;
    const images = attached.map((button) => button.firstChild);
    const question = { role: "user", content: contentOf(text, images) };
    const { messages } = this; // restart() replaces the list, so that a reply which it stops cannot join the new one
    const [exchange, request, notes] = [new Exchange(this.log, text, images), new AbortController(), []];
    const note = (words, attributes) => notes.push(element("p", { class: "note", ...attributes }, words));
    this.input.value = "";
    this.attachments.replaceChildren();
    this.setRequest(request);
    let isKept = true;
    try {
      for await (const choice of streamReply(this.path, [...messages, question], request.signal)) {
        exchange.add(choice.delta);
        if (choice.finish_reason === "length") note("The reply was cut at its limit of tokens.");
      }
    } catch (failure) {
      isKept = request.signal.aborted && exchange.answer !== "";
      const reason = failure instanceof TypeError ? "The connection to the server failed." : failure.message;
      if (request.signal.aborted) note("Stopped.");
      else note(reason, { role: "alert" });
    }
    const reply = { role: "assistant", content: exchange.answer, reasoning_content: exchange.reasoning || undefined };
    if (isKept) messages.push(question, reply);
    else if (messages === this.messages) {
      this.input.value ||= text;
      this.attachments.prepend(...attached);
    }
    exchange.node.classList.toggle("dropped", !isKept);
    exchange.draw(...notes);
    this.setRequest(null);
  }
}
