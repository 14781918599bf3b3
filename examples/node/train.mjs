// Train for one epoch on onnxruntime-node, save the state, and predict.
// usage: node train.mjs FOLDER, which `python examples/standalone.py FOLDER` wrote.

import fs from "node:fs";

const [BATCH, SIDE, PIXELS] = [32, 8, 64];

if (process.argv.length !== 3) {
  console.error("usage: node train.mjs FOLDER");
  process.exit(2);
}
process.chdir(process.argv[2]);
process.env.ORT_DISABLE_TELEMETRY ??= "1"; // read when the runtime is imported
const { InferenceSession, Tensor } = (await import("onnxruntime-node")).default;

const read = (path, Type) => new Type(new Uint8Array(fs.readFileSync(path)).buffer);
const imagesAt = (images, at, rows) =>
  new Tensor(images.slice(at * PIXELS, (at + rows) * PIXELS), [rows, 1, SIDE, SIDE]);

const train = await InferenceSession.create("model/train.onnx");
const predict = await InferenceSession.create("model/predict.onnx");
const start = fs.existsSync("saved.bin") ? "saved.bin" : "model/state.bin";
let state = new Tensor(read(start, Float32Array));

const images = read("train_images.bin", Float32Array);
const labels = read("train_labels.bin", BigInt64Array);
for (let at = 0; at < labels.length; at += BATCH) {
  const label = labels.slice(at, at + BATCH);
  const outputs = await train.run({
    image: imagesAt(images, at, label.length),
    label: new Tensor(label),
    trainmod_state: state,
    trainmod_lr: new Tensor(Float32Array.of(3e-3)),
  });
  state = outputs.trainmod_next_state;
  console.log(`loss ${outputs.loss.data[0].toPrecision(7)}`);
}

// Whenever the process is killed, the file holds the old state or the new one.
fs.writeFileSync("saved.tmp", state.data, { flush: true });
fs.renameSync("saved.tmp", "saved.bin");

const testImages = read("test_images.bin", Float32Array);
const testLabels = read("test_labels.bin", BigInt64Array);
let right = 0;
for (const [at, label] of testLabels.entries()) {
  const { logits } = await predict.run({ image: imagesAt(testImages, at, 1), trainmod_state: state });
  right += logits.data.indexOf(Math.max(...logits.data)) === Number(label);
}
console.log(`right ${right} of ${testLabels.length}`);
