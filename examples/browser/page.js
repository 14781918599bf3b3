// The pad, the buttons and the plot. The model is in worker.js.

import { paint } from "./drawing.js";

const $ = (id) => document.getElementById(id);
const pad = $("pad");
const worker = new Worker("worker.js", { type: "module" });
let strokes = [];
let pointer; // the one that is drawing
let isTaught = false; // if so, the next stroke starts a new drawing
let asked = 0; // an answer to any earlier question is stale

const redraw = () => paint(pad.getContext("2d"), strokes, 36);

function askForGuess() {
  asked++;
  $("guess").setAttribute("aria-busy", true);
  $("digits").disabled = !strokes.length;
  if (strokes.length) worker.postMessage({ action: "guess", strokes, id: asked });
  else showGuess([]);
}

function clear() {
  [strokes, pointer, isTaught] = [[], undefined, false];
  redraw();
  askForGuess();
}

function extendStroke(event) {
  if (event.pointerId !== pointer) return;
  const scale = pad.width / pad.clientWidth;
  strokes.at(-1).push([event.offsetX * scale, event.offsetY * scale]);
  redraw();
}

pad.onpointerdown = (event) => {
  if (!event.isPrimary || event.button) return;
  if (isTaught) clear();
  pad.setPointerCapture((pointer = event.pointerId));
  strokes.push([]);
  extendStroke(event);
};
pad.onpointermove = extendStroke;
pad.onpointerup = pad.onpointercancel = (event) => {
  if (event.pointerId !== pointer) return;
  pointer = undefined;
  askForGuess();
};

for (let label = 0; label < 10; label++) {
  const button = $("digits").appendChild(document.createElement("button"));
  button.textContent = label;
  button.onclick = () => {
    isTaught = true;
    $("status").textContent = "Learning…";
    worker.postMessage({ action: "teach", strokes, label });
    askForGuess();
  };
}
$("clear").onclick = clear;
$("reset").onclick = () => {
  if (!confirm("Delete your drawings, and all that the model learnt from them?")) return;
  worker.postMessage({ action: "reset" });
  clear();
};

function showGuess(probabilities) {
  $("guess").setAttribute("aria-busy", false);
  const best = Math.max(...probabilities);
  $("guess").textContent = probabilities.length ? probabilities.indexOf(best) : "";
  for (const [digit, button] of [...$("digits").children].entries())
    button.style.setProperty("--share", `${100 * (probabilities[digit] ?? 0)}%`);
}

function showLosses(losses) {
  const x = (step) => 40 + (360 * step) / Math.max(losses.length - 1, 60);
  const y = (loss) => Math.min(Math.max(36 - 26 * Math.log10(loss), 1), 123);
  $("plot").setAttribute("points", losses.map((loss, step) => [x(step), y(loss)]).join(" "));
  $("loss").textContent = losses.at(-1)?.toPrecision(2) ?? "";
}

worker.onmessage = ({ data: { id, probabilities, losses, status } }) => {
  if (id === asked) showGuess(probabilities);
  if (losses) showLosses(losses);
  if (status) $("status").textContent = status;
};
worker.onerror = () => ($("status").textContent = "The worker did not start. See the console.");
worker.postMessage({ action: "start" });
