import { stream } from "./api.js";
import { $, element, figure, muted } from "./dom.js";
import { ReplyView } from "./tokens.js";

const form = $("#composer");
const turns = $("#turns");
let history = [];
let running = null;
let measured = false;

export function offerModels(names) {
  const select = form.elements.model;
  // Replacing the options would close the open list.
  if (names.join("\n") === [...select.options].map((option) => option.value).join("\n")) return;
  const chosen = select.value;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

function requestBody(messages) {
  const { model, system } = form.elements;
  const numbers = [...form.querySelectorAll("input[type=number]")].filter((input) => input.value);
  return {
    model: model.value || undefined,
    messages: [...(system.value ? [{ role: "system", content: system.value }] : []), ...messages],
    ...Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber])),
    logprobs: true,
    stream_options: { include_usage: true },
  };
}

async function send(text, urls) {
  const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const message = { role: "user", content: images.length ? [...images, { type: "text", text }] : text };
  const view = new ReplyView();
  turns.append(element("div", { className: "turn user" }, ...urls.map(picture), text), view.element);
  turns.scrollTop = turns.scrollHeight;

  const conversation = history; // "New chat" may replace it meanwhile
  const started = performance.now();
  let firstToken, usage, finishReason, footer;
  try {
    for await (const chunk of stream("v1/chat/completions", requestBody([...history, message]), running.signal)) {
      firstToken ??= performance.now();
      usage = chunk.usage ?? usage;
      for (const choice of chunk.choices) {
        finishReason = choice.finish_reason;
        keepingScroll(() => view.add(choice));
      }
    }
    const facts = [`first token in ${figure(firstToken - started)} ms`];
    if (usage) facts.unshift(`${usage.completion_tokens} tokens in ${figure((performance.now() - started) / 1000)} s`);
    if (finishReason === "length") facts.push("cut off at the token limit");
    footer = muted(facts.join(" · "), "footer");
  } catch (error) {
    footer = running.signal.aborted ? muted("stopped", "footer") : element("footer", { className: "error" }, error.message);
  }
  keepingScroll(() => view.element.append(footer));
  // A message that got no reply is left out, or its fault would spoil every later one.
  if (view.text || finishReason) conversation.push(message, { role: "assistant", content: view.text });
}

/** Follow a growing reply, unless the reader has scrolled up. Measuring forces a layout, so once a frame. */
function keepingScroll(grow) {
  if (!measured) {
    measured = true;
    const following = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
    requestAnimationFrame(() => {
      measured = false;
      if (following) turns.scrollTop = turns.scrollHeight;
    });
  }
  grow();
}

const picture = (src) => element("img", { src, alt: "An attached image" });

function attach(files) {
  for (const file of files) {
    const thumbnail = element("button", { type: "button", title: `Remove ${file.name}` });
    thumbnail.onclick = () => thumbnail.remove();
    $("#attached").append(thumbnail); // now, so that the images keep their order
    const reader = new FileReader();
    reader.onload = () => thumbnail.append(picture(reader.result));
    reader.onerror = () => thumbnail.remove();
    reader.readAsDataURL(file);
  }
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const text = $("#message").value.trim();
  const urls = [...form.querySelectorAll("#attached img")].map((image) => image.src);
  const stillReading = urls.length < $("#attached").children.length;
  if (stillReading || !(text || urls.length)) return;
  $("#message").value = "";
  $("#attached").replaceChildren();
  running = new AbortController();
  $("#send").textContent = "Stop";
  await send(text, urls);
  running = null;
  $("#send").textContent = "Send";
};

$("#message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) form.requestSubmit();
};
$("#clear").onclick = () => {
  running?.abort();
  history = [];
  turns.replaceChildren();
};
$("#attach").onclick = () => $("#files").click();
$("#files").onchange = ({ target }) => {
  attach(target.files);
  target.value = "";
};
$("#message").onpaste = ({ clipboardData }) => attach(clipboardData.files);
$("#playground").ondragover = (event) => event.preventDefault();
$("#playground").ondrop = (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
  attach(event.dataTransfer.files);
};
