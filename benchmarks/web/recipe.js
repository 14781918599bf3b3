// ONNX Runtime's own recipe: the files of `generate_artifacts`, in a `TrainingSession`.

import * as ort from "./node_modules/onnxruntime-web-training/dist/ort.training.wasm.min.mjs";

export async function load({ batches, threads }) {
  ort.env.wasm.numThreads = threads;
  const session = await ort.TrainingSession.create({
    checkpointState: "files/recipe/checkpoint",
    trainModel: "files/recipe/training_model.onnx",
    optimizerModel: "files/recipe/optimizer_model.onnx",
  });
  const [imageName, labelName] = session.trainingInputNames;
  return batches.map(([x, label]) => {
    const feeds = {
      [imageName]: new ort.Tensor("float32", x.values, x.shape),
      [labelName]: new ort.Tensor("int64", label.values, label.shape),
    };
    return async () => {
      const { loss } = await session.runTrainStep(feeds);
      await session.runOptimizerStep();
      await session.lazyResetGrad();
      return loss.data[0];
    };
  });
}
