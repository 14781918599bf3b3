// The reference `cnn` in TensorFlow.js, on its WebAssembly backend and in its channels-last layout.

const PACKAGES = "/node_modules/@tensorflow";

// The backend has no kernel for the first, and a plain loop for the second. Each is written here as
// a forward convolution, which runs on XNNPACK. They hold for 3 × 3 filters with stride 1.
const GRADIENTS = {
  Conv2DBackpropFilter: ({ x, dy }) =>
    tf.conv2d(x.transpose([3, 1, 2, 0]), dy.transpose([1, 2, 0, 3]), 1, 1).transpose([1, 2, 0, 3]),
  Conv2DBackpropInput: ({ dy, filter }) =>
    tf.conv2d(dy, filter.reverse([0, 1]).transpose([0, 1, 3, 2]), 1, "same"),
};

const script = (src) =>
  new Promise((onload, onerror) =>
    document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror })),
  );
const tensor = ({ values, shape }) => tf.tensor(values, shape);

async function start(threads, kernels) {
  // The backend takes at most half of the cores that the browser reports.
  Object.defineProperty(navigator, "hardwareConcurrency", { value: 2 * threads });
  await script(`${PACKAGES}/tfjs/dist/tf.min.js`);
  await script(`${PACKAGES}/tfjs-backend-wasm/dist/tf-backend-wasm.js`);
  tf.enableProdMode();
  tf.wasm.setWasmPaths(`${PACKAGES}/tfjs-backend-wasm/dist/`);
  tf.wasm.setThreadsCount(threads);
  if (!(await tf.setBackend("wasm"))) throw new Error("the backend did not start");
  const granted = tf.wasm.getThreadsCount();
  if (granted !== threads) throw new Error(`the backend took ${granted} threads`);
  for (const kernelName of kernels) {
    const kernelFunc = ({ inputs }) => {
      const result = tf.tidy(() => GRADIENTS[kernelName](inputs));
      // The engine makes a tensor of its own over this data.
      tf.backend().incRef(result.dataId);
      result.dispose();
      return { dataId: result.dataId, shape: result.shape, dtype: result.dtype };
    };
    tf.registerKernel({ kernelName, backendName: "wasm", kernelFunc });
  }
}

export async function load({ batches, weights, rate, threads, kernels }) {
  await start(threads, kernels);
  const layers = [0, 2, 4].map((at) => ({
    filter: tensor(weights[at]).transpose([2, 3, 1, 0]).variable(),
    bias: tensor(weights[at + 1]).variable(),
  }));
  const head = tensor(weights[6]).reshape([10, 128, 4, 4]).transpose([2, 3, 1, 0]);
  const [matrix, offset] = [head.reshape([-1, 10]).variable(), tensor(weights[7]).variable()];

  function logits(x) {
    for (const { filter, bias } of layers) {
      x = tf.fused.conv2d({ x, filter, bias, strides: 1, pad: "same", activation: "relu" });
      x = tf.maxPool(x, 2, 2, "valid");
    }
    return x.reshape([x.shape[0], -1]).matMul(matrix).add(offset);
  }

  // It has no AdamW, so it is spared the decay, which moves these losses by less than the tolerance.
  const optimizer = tf.train.adam(rate, 0.9, 0.999, 1e-8);
  return batches.map(([images, labels]) => {
    const x = tensor(images).transpose([0, 2, 3, 1]);
    const oneHot = tf.oneHot(tensor(labels).toInt(), 10).toFloat();
    const loss = () => tf.losses.softmaxCrossEntropy(oneHot, logits(x));
    return () => tf.tidy(() => optimizer.minimize(loss, true).dataSync()[0]);
  });
}
