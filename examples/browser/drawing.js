// A drawing is a list of strokes, and a stroke a list of [x, y].

export function paint(context, strokes, pen) {
  context.clearRect(0, 0, context.canvas.width, context.canvas.height);
  Object.assign(context, { lineWidth: pen, lineCap: "round", lineJoin: "round" });
  context.beginPath();
  for (const stroke of strokes) {
    context.moveTo(stroke[0][0] + 0.01, stroke[0][1]); // a line of no length would not show
    for (const point of stroke) context.lineTo(...point);
  }
  context.stroke();
}

const bitmap = new OffscreenCanvas(32, 32).getContext("2d", { willReadFrequently: true });

function extent(strokes, axis) {
  const values = strokes.flat().map((point) => point[axis]);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  return { middle: (low + high) / 2, size: Math.max(high - low, 1) };
}

// 8 × 8 pixels from 0 to 1, like scikit-learn's digits. Those fill the height of a 32 × 32 bitmap
// and about 20 of its columns, with a thick pen, and a pixel is the ink in a block of 4 × 4.
export function pixelsOf(strokes, slant = 0) {
  strokes = strokes.map((stroke) => stroke.map(([x, y]) => [x + slant * y, y]));
  const [across, down] = [extent(strokes, 0), extent(strokes, 1)];
  const width = Math.min(16, (32 * across.size) / down.size);
  const pen = Math.max(4.5, 10 - width / 2); // their ones are thicker still
  const place = ([x, y]) => [
    16 + ((x - across.middle) / across.size) * width,
    16 + ((y - down.middle) / down.size) * (32 - 4.5),
  ];
  paint(bitmap, strokes.map((stroke) => stroke.map(place)), pen);

  const [{ data }, pixels] = [bitmap.getImageData(0, 0, 32, 32), new Float32Array(64)];
  for (let y = 0; y < 32; y++)
    for (let x = 0; x < 32; x++)
      pixels[(y >> 2) * 8 + (x >> 2)] += data[(y * 32 + x) * 4 + 3] / 255 / 16;
  return pixels;
}
