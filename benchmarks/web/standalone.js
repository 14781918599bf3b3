// trainmod's standalone model, on stock onnxruntime-web with its default session options.

import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

export async function load({ batches, rate, threads }) {
  ort.env.wasm.numThreads = threads;
  const train = await ort.InferenceSession.create("files/standalone/train.onnx");
  const bytes = await (await fetch("files/standalone/state.bin")).arrayBuffer();
  let state = new ort.Tensor(new Float32Array(bytes));
  return batches.map(([x, label]) => {
    const feeds = {
      x: new ort.Tensor("float32", x.values, x.shape),
      label: new ort.Tensor("int64", label.values, label.shape),
      trainmod_lr: new ort.Tensor("float32", [rate]),
    };
    return async () => {
      const outputs = await train.run({ ...feeds, trainmod_state: state });
      state = outputs.trainmod_next_state;
      return outputs.loss.data[0];
    };
  });
}
