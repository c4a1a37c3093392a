// The playground's chat: its form, its images, and which messages each request holds.
import { $, element, setText } from "./dom.js";
import { Exchange, picture } from "./exchange.js";
import { chosenModel, watchModel } from "./models.js";
import { keep } from "./saved.js";

const form = $("#composer");
const turns = $("#turns");
let exchanges = [];
let running = null;
let measured = false;

// A gateway's replica that is another kind of server says neither, and may refuse.
const takesImages = (model) => model.takes_images !== false;
const takesMessages = (model) => model.takes_messages !== false;

const attachedImages = () => [...form.querySelectorAll("#attached img")].map((image) => image.src);
const atEnd = () => turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
const refuse = (text) => setText($("#refusal"), text);

function requestFor(model, earlier, exchange) {
  const numbers = [...form.querySelectorAll("input[type=number]")].filter((input) => input.value);
  const { top_logprobs = 0, ...options } = Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber]));
  const common = { model: model.id, ...options, stream_options: { include_usage: true } };
  if (!takesMessages(model)) {
    // Left out, the limit on this route is 16 tokens.
    return ["v1/completions", { max_tokens: 256, ...common, prompt: exchange.record.text, logprobs: top_logprobs }];
  }
  const messages = [...earlier.flatMap(({ question, answer }) => [question, answer]), exchange.question];
  if (form.elements.system.value) messages.unshift({ role: "system", content: form.elements.system.value });
  return ["v1/chat/completions", { ...common, messages, logprobs: true, top_logprobs }];
}

function add(record) {
  const exchange = new Exchange(record, retry);
  exchanges.push(exchange);
  turns.append(exchange.element);
  return exchange;
}

/** Whether a message with these images can go now. If not, the form says why. */
function canSend(images) {
  const model = chosenModel();
  const earlier = exchanges.some(({ answered, record }) => answered && record.images.length);
  refuse("");
  if (running || !form.reportValidity()) return false;
  if (takesImages(model) || !(images.length || (earlier && takesMessages(model)))) return true;
  refuse(`${model.id} takes no images, and this ${images.length ? "message" : "chat"} has one.`);
  return false;
}

async function send(text, images) {
  const model = chosenModel();
  const earlier = exchanges.filter(({ answered }) => answered);
  const exchange = add({ text, images });
  $("#message").focus(); // the button that had the focus is about to lose it
  setRunning(new AbortController());
  const replying = exchange.run(model, ...requestFor(model, earlier, exchange), running.signal, followReply);
  turns.scrollTop = turns.scrollHeight;
  await replying;
  setRunning(null);
}

/** The message moves to the end, which is where the model will see it. */
function retry(exchange) {
  const { text, images } = exchange.record;
  if (!canSend(images)) return;
  exchanges = exchanges.filter((other) => other !== exchange);
  exchange.element.remove();
  send(text, images);
}

/** Send and Stop are two buttons that never move, so a double click cannot hit both. */
function setRunning(controller) {
  running = controller;
  if (document.activeElement === $("#stop")) $("#message").focus();
  $("#send").disabled = Boolean(running);
  $("#stop").disabled = !running;
  turns.ariaBusy = String(Boolean(running)); // or a screen reader would say each token apart
}

/** Follow a growing reply, unless the reader has scrolled up. Measuring forces a layout, so once a frame. */
function followReply() {
  if (measured) return;
  measured = true;
  const following = atEnd();
  requestAnimationFrame(() => {
    measured = false;
    if (following) turns.scrollTop = turns.scrollHeight;
  });
}

function addThumbnail() {
  const thumbnail = element("button", { type: "button", title: "Remove this image", ariaLabel: "Remove this image" });
  thumbnail.onclick = () => thumbnail.remove();
  $("#attached").append(thumbnail);
  return thumbnail;
}

function attach(files) {
  if (!files.length) return;
  if (!takesImages(chosenModel())) return refuse(`${chosenModel().id} takes no images.`);
  refuse("");
  for (const file of files) {
    if (!file.type.startsWith("image/")) {
      refuse(`${file.name} is not an image.`);
      continue;
    }
    const thumbnail = addThumbnail(); // now, so that the images keep their order
    const reader = new FileReader();
    reader.onload = () => thumbnail.append(picture(reader.result));
    reader.onerror = () => {
      thumbnail.remove();
      refuse(`${file.name} cannot be read.`);
    };
    reader.readAsDataURL(file);
  }
}

watchModel((model) => {
  $("#attach").hidden = !takesImages(model);
  $("#system").hidden = !takesMessages(model);
  form.elements.max_tokens.placeholder = takesMessages(model) ? "any" : "256";
  const chatting = `Type a message. Enter sends it${takesImages(model) ? "; paste or drop images" : ""}.`;
  $("#message").placeholder = takesMessages(model) ? chatting : "No chat template: each text is continued alone.";
});

form.onsubmit = (event) => {
  event.preventDefault();
  const [text, images] = [$("#message").value.trim(), attachedImages()];
  const stillReading = images.length < $("#attached").children.length;
  if (stillReading || !(text || images.length) || !canSend(images)) return;
  $("#message").value = "";
  $("#attached").replaceChildren();
  send(text, images);
};
$("#message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) form.requestSubmit();
};
$("#stop").onclick = () => running?.abort();
$("#clear").onclick = () => {
  running?.abort();
  exchanges = [];
  turns.replaceChildren();
  refuse("");
};
$("#model").addEventListener("change", () => refuse(""));
$("#attach").onclick = () => $("#files").click();
$("#files").onchange = ({ target }) => {
  attach(target.files);
  target.value = "";
};
$("#message").onpaste = ({ clipboardData }) => attach(clipboardData.files);
$("#playground").ondragover = (event) => event.preventDefault();
$("#playground").ondrop = (event) => {
  if (event.dataTransfer.files.length) event.preventDefault(); // or the browser would open the file
  if (!form.hidden) attach(event.dataTransfer.files);
};

const saved = keep("chat", () => ({ records: exchanges.map(({ record }) => record), images: attachedImages() }));
for (const record of saved?.records ?? []) add(record);
for (const url of saved?.images ?? []) addThumbnail().append(picture(url));
// The chat's end stays in view when it is first shown, and when a notice or a keyboard takes some of its room.
let wasAtEnd = true;
turns.onscroll = () => (wasAtEnd = atEnd());
new ResizeObserver(() => {
  if (wasAtEnd) turns.scrollTop = turns.scrollHeight;
}).observe(turns);
