// Guesses and trains, off the page's thread. The stored record is all that it remembers.

import { pixelsOf } from "./drawing.js";
import { InferenceSession, Tensor, env } from "./ort.wasm.bundle.min.mjs";
import * as storage from "./storage.js";

const [BATCH, PIXELS, RATE, STEPS, PLOTTED_STEPS] = [32, 64, 2e-3, 30, 300];
// A batch has the new drawing, then earlier ones, then original digits, so that none is forgotten.
const [NEW_ROWS, DRAWN_ROWS] = [6, 16];

let train, predict, firstState, originals;

const pick = (items) => items[Math.floor(Math.random() * items.length)];
const recall = async () => ({ state: firstState, drawings: [], losses: [], ...(await storage.read()) });

async function download(name, Type) {
  const response = await fetch(`model/${name}`);
  if (!response.ok) throw new Error(`model/${name} did not load: ${response.status}`);
  return new Type(await response.arrayBuffer());
}

function batchOf(drawing, drawings) {
  const [images, labels] = [new Float32Array(BATCH * PIXELS), new BigInt64Array(BATCH)];
  for (let row = 0; row < BATCH; row++) {
    const example = row < NEW_ROWS ? drawing : pick(row < DRAWN_ROWS ? drawings : originals);
    const slant = 0.4 * (Math.random() - 0.5); // nobody draws the same digit twice
    images.set(example.pixels ?? pixelsOf(example.strokes, slant), row * PIXELS);
    labels[row] = BigInt(example.label);
  }
  return { image: new Tensor(images, [BATCH, 1, 8, 8]), label: new Tensor(labels) };
}

async function learn({ state, drawings, losses }, steps, drawing) {
  for (let step = 0; step < steps; step++) {
    const outputs = await train.run({
      ...batchOf(drawing ?? pick(drawings), drawings),
      trainmod_state: new Tensor(state),
      trainmod_lr: new Tensor(Float32Array.of(RATE)),
    });
    state = outputs.trainmod_next_state.data;
    losses = [...losses, outputs.loss.data[0]].slice(-PLOTTED_STEPS);
    postMessage({ losses });
  }
  await storage.write({ state, drawings, losses });
}

async function probabilitiesOf(pixels, state) {
  const image = new Tensor(pixels, [1, 1, 8, 8]);
  const { logits } = await predict.run({ image, trainmod_state: new Tensor(state) });
  const odds = logits.data.map((logit) => Math.exp(logit - Math.max(...logits.data)));
  const total = odds.reduce((sum, value) => sum + value);
  return odds.map((value) => value / total);
}

async function report(note = "") {
  const { drawings, losses } = await recall();
  postMessage({ losses, status: `${note}Drawings learnt: ${drawings.length}` });
}

const actions = {
  async start() {
    env.wasm.numThreads = 1; // more would need headers that not every host sends
    train = await InferenceSession.create(await download("train.onnx", Uint8Array));
    predict = await InferenceSession.create(await download("predict.onnx", Uint8Array));
    firstState = await download("state.bin", Float32Array);
    const images = await download("images.bin", Float32Array);
    originals = Array.from(await download("labels.bin", Uint8Array), (label, at) => ({
      label,
      pixels: images.subarray(at * PIXELS, (at + 1) * PIXELS),
    }));

    const { state, drawings } = await recall();
    // The model refuses a state that is not its own. The drawings are still good.
    const fits = await probabilitiesOf(originals[0].pixels, state).catch(() => false);
    if (fits) return report();
    const steps = Math.min(STEPS * drawings.length, PLOTTED_STEPS);
    await learn({ state: firstState, drawings, losses: [] }, steps);
    await report("The model has changed, so it learnt your drawings again. ");
  },

  async guess({ strokes, id }) {
    const { state } = await recall();
    postMessage({ id, probabilities: await probabilitiesOf(pixelsOf(strokes), state) });
  },

  async teach({ strokes, label }) {
    const [record, drawing] = [await recall(), { strokes, label }];
    // Pressing another digit for the same drawing takes the first one back.
    const isOther = (old) => JSON.stringify(old.strokes) !== JSON.stringify(strokes);
    await learn({ ...record, drawings: [...record.drawings.filter(isOther), drawing] }, STEPS, drawing);
    await report();
  },

  async reset() {
    await storage.write({});
    await report();
  },
};

// A session takes one run at a time, so each action waits for the one before.
let queue = Promise.resolve();
onmessage = ({ data }) => {
  queue = queue
    .then(() => actions[data.action](data))
    .catch((error) => postMessage({ status: `Could not ${data.action}: ${error?.message ?? error}` }));
};
