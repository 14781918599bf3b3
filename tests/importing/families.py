"""One model for each family of operators. Each takes `x`, whose first two axes may vary."""

import ml_dtypes
import numpy as np

from tests.importing.support import parse


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def model(body, opset=21, functions="", **weights):
    """`x` is [n, t, 4], and `h` is that after a trained layer. Results are named `y...`."""
    lines = [line.strip() for line in body.strip().splitlines()]
    top = [line for line in body.splitlines() if line.startswith("        y")]
    results = [name.strip() for line in top for name in line.partition("=")[0].split(",")]
    outputs = ", ".join(f"float[] {name}" for name in results)
    text = "\n".join(["h = MatMul(x, first)", *lines])
    numbers = {f"i{n}".replace("-", "m"): ints(n) for n in range(-2, 5)}
    scalars = {f"s{n}": np.int64(n) for n in range(4)} | {"half": np.float32(0.5)}
    graph = f"g (float[n, t, 4] x) => ({outputs}) {{\n{text}\n}}\n{functions}"
    return parse(graph, opset, first=(4, 4), **numbers, **scalars, **weights)


def elementwise():
    return model(
        """
        a = Abs(h)
        p = Add(a, half)
        y1 = Pow(p, half)
        y2 = Clip(h, , half)
        e = Erf(h)
        y3 = Max(h, e, x)
        c = Greater(h, x)
        y4 = Where(c, h, e)
        y5 = Mod<fmod = 1>(h, half)
        y6 = Mean(h, x, p)
        y7 = PRelu(h, slope)
        y8 = HardSigmoid(h)
        y9 = Selu(h)
        ya = Gelu<approximate = "tanh">(h)
        yb = LogSoftmax<axis = 1>(h)
        yc = Shrink(h)
        yd = Hardmax(h)
        ye = Sign(h)
        """,
        slope=(4,),
    )


def sizes():
    return model(
        """
        shape = Shape(h)
        n = Gather(shape, s0)
        t = Gather(shape, s1)
        rows = Mul(n, t)
        count = Unsqueeze(rows, i0)
        flat = Concat<axis = 0>(count, i2, im1)
        y1 = Reshape(h, flat)
        front = Slice(shape, i0, i2)
        wanted = Concat<axis = 0>(front, im1)
        free = Equal(wanted, im1)
        sizes = Where(free, i1, wanted)
        y2 = Expand(row, sizes)
        steps = Range(s0, t, s1)
        y3 = Gather(table, steps)
        length = Cast<to = 1>(t)
        root = Sqrt(length)
        y4 = Div(h, root)
        y5 = ConstantOfShape<value = float[1] {2.0}>(front)
        more = Add(t, s1)
        middle = Div(more, s2)
        end = Reshape(middle, i1)
        y6 = Slice(h, i0, end, i1)
        total = ReduceProd(shape)
        y7 = Reshape(h, total)
        backwards = Slice(shape, im1, far, i0, im1)
        y8 = Reshape(h, backwards)
        """,
        row=(4,),
        table=(8, 3),
        far=ints(-(2**63) + 1),
    )


def shapes():
    return model(
        """
        y1 = Slice(h, im1, far, i1, im2)
        y2, y3 = Split<axis = 2, num_outputs = 2>(h)
        y4 = Pad(h, pads, half)
        y5 = Pad<mode = "edge">(h, pads)
        y6 = Pad<mode = "reflect">(h, last, , i2)
        y7 = Tile(h, repeats)
        y8 = Trilu<upper = 0>(h, s1)
        y9 = Flatten<axis = 2>(h)
        swapped = Transpose<perm = [0, 2, 1]>(h)
        image = Unsqueeze(swapped, im1)
        spread = DepthToSpace<blocksize = 2>(image)
        ya = SpaceToDepth<blocksize = 2>(spread)
        yb = Squeeze(image, i3)
        parts = SplitToSequence<axis = 2, keepdims = 0>(h)
        fewer = SequenceErase(parts, s1)
        yc = ConcatFromSequence<axis = 0, new_axis = 1>(fewer)
        """,
        far=ints(-(2**63) + 1),
        pads=ints(0, 1, 2, 0, 2, 1),
        last=ints(2, 1),
        repeats=ints(1, 2, 2),
    )


def indexing():
    return model(
        """
        y1 = Gather<axis = 2>(h, picks)
        best = ArgMax<axis = 2>(x)
        y2 = GatherElements<axis = 2>(h, best)
        y3 = ScatterElements<axis = 2, reduction = "add">(h, best, y2)
        y4 = GatherND<batch_dims = 2>(h, best)
        top, order = TopK(h, i2)
        y5 = Identity(top)
        y6 = OneHot(best, i4, levels)
        columns = Transpose<perm = [2, 0, 1]>(h)
        pair = Slice(columns, i0, i2)
        y7 = ScatterND(columns, places, pair)
        y8 = CumSum<exclusive = 1, reverse = 1>(h, s1)
        y9 = ReduceL2(h, im1)
        ya = ReduceLogSumExp<keepdims = 0>(h, i1)
        yb = ReduceMax(h)
        yc = ReduceProd(h, i2)
        yd = Einsum<equation = "nta, nsa -> nts">(h, x)
        """,
        picks=ints(-1, 0, 0),
        levels=floats(0, 1),
        places=ints(3, -3)[:, None],
    )


def images():
    return model(
        """
        line = Transpose<perm = [0, 2, 1]>(h)
        tall = Unsqueeze(line, i3)
        image = Mul(tall, columns)
        y1 = Conv<auto_pad = "SAME_UPPER", strides = [2, 2], group = 2>(image, kernel, bias)
        y2 = ConvTranspose<strides = [2, 2], pads = [1, 0, 0, 1]>(image, kernel)
        y3 = MaxPool<kernel_shape = [2, 2], pads = [0, 0, 1, 1]>(image)
        y4 = AveragePool<kernel_shape = [3, 2], pads = [1, 0, 1, 1], strides = [2, 2]>(image)
        y5 = GlobalAveragePool(image)
        y6 = Resize<mode = "linear">(image, , scales)
        front = Shape<end = 3>(y6)
        sizes = Concat<axis = 0>(front, i2)
        y7 = Resize<nearest_mode = "floor">(image, , , sizes)
        y8 = BatchNormalization(image, gain, bias, mean, variance)
        y9 = InstanceNormalization(image, gain, bias)
        ya = LayerNormalization(h, gain, bias)
        yb = GroupNormalization<num_groups = 2>(image, gain, bias)
        yc = LpNormalization(h)
        """,
        columns=(5,),
        kernel=(4, 2, 3, 3),
        gain=(4,),
        bias=(4,),
        mean=(4,),
        variance=floats(1, 2, 3, 4),
        scales=floats(1, 1, 2, 1.5),
    )


def recurrent():
    return model(
        """
        steps = Transpose<perm = [1, 0, 2]>(h)
        y1, y2 = LSTM<hidden_size = 2, direction = "bidirectional">(steps, lw, lr, lb)
        y3, y4 = GRU<hidden_size = 2>(steps, gw, gr)
        y5 = GRU<hidden_size = 2, linear_before_reset = 1>(steps, gw, gr, gb)
        """,
        **{"lw": (2, 8, 4), "lr": (2, 8, 2), "lb": (2, 16)},
        **{"gw": (1, 6, 4), "gr": (1, 6, 2), "gb": (1, 12)},
    )


def control():
    return model(
        """
        total = ReduceSum<keepdims = 0>(h)
        positive = Greater(total, half)
        y1 = If(positive) <
            then_branch = a () => (float[] root) { root = Sqrt(total) },
            else_branch = b () => (float[] twice) { twice = Add(total, total) }>
        y2, y3 = Loop(s3, true, h) <
            body = c (int64 i, bool go, float[] old) => (bool on, float[] new, float[] seen) {
                on = Identity(go)
                mixed = MatMul(old, first)
                new = Tanh(mixed)
                seen = Gather<axis = 2>(new, i)
            }>
        y4 = Loop(s3, positive, total) <
            body = d (int64 i, bool go, float[] old) => (bool on, float[] new) {
                new = Mul(old, half)
                on = Greater(new, half)
            }>
        steps = Transpose<perm = [1, 0, 2]>(h)
        start = ReduceMean<keepdims = 0>(h, i1)
        y5, y6 = Scan(start, steps) <num_scan_inputs = 1,
            body = e (float[] old, float[] item) => (float[] new, float[] copy) {
                added = Add(old, item)
                new = Tanh(added)
                copy = Identity(new)
            }>
        y7 = local.Leak<slope = 0.2>(h)
        """,
        functions="""<domain: "local", opset_import: ["": 21]>
        Leak<slope>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""",
        true=np.array(True),
    )


def defined_by_onnx():
    return model(
        """
        y1 = Attention<is_causal = 1, q_num_heads = 2, kv_num_heads = 2>(h, x, h)
        y2 = RMSNormalization(h, gain)
        y3 = Swish(h)
        signal = Unsqueeze(h, i3)
        y4 = DFT<onesided = 1>(signal)
        labels = ArgMax<axis = 2, keepdims = 0>(x)
        scores = Transpose<perm = [0, 2, 1]>(h)
        y5 = SoftmaxCrossEntropyLoss(scores, labels)
        """,
        opset=24,
        gain=(4,),
    )


def quantised():
    # Without VNNI, ONNX Runtime's integer product saturates on weights of more than seven bits.
    levels = np.random.default_rng(0).integers(-60, 60, (4, 4)).astype(np.int8)
    return model(
        """
        matrix = DequantizeLinear<axis = 1>(levels, scales, zeros)
        y1 = MatMul(h, matrix)
        rounded = QuantizeLinear(h, step, middle)
        moved = Transpose<perm = [1, 0, 2]>(rounded)
        y2 = DequantizeLinear(moved, step, middle)
        q, scale, zero = DynamicQuantizeLinear(h)
        sums = MatMulInteger(q, levels, zero)
        wide = Cast<to = 1>(sums)
        both = Mul(scale, step)
        y3 = Mul(wide, both)
        product = QLinearMatMul(rounded, step, middle, levels, step, none, half, middle)
        y4 = DequantizeLinear(product, step, middle)
        """,
        levels=levels,
        scales=floats(0.01, 0.02, 0.03, 0.01),
        zeros=np.int8([0, 1, -2, 3]),
        step=np.float32(0.037),
        middle=np.uint8(128),
        none=np.int8(0),
        opset=19,
    )


def onnx_runtimes_own():
    rng = np.random.default_rng(0)
    return model(
        """
        y1 = com.microsoft.BiasGelu(h, bias)
        y2 = com.microsoft.QuickGelu(h)
        y3 = com.microsoft.FusedMatMul<alpha = 0.5, transB = 1>(h, x)
        y4 = com.microsoft.SkipLayerNormalization(h, x, gain, bias)
        y5 = com.microsoft.DynamicQuantizeMatMul(h, levels, step)
        wide = MatMul(h, widen)
        y6 = com.microsoft.MatMulNBits<K = 40, N = 2, bits = 4, block_size = 16>(
            wide, packed, scales, zeros)
        matrix = DequantizeLinear<axis = 0, block_size = 2>(nibbles, blocks)
        y7 = MatMul(h, matrix)
        """,
        bias=(4,),
        gain=(4,),
        widen=(4, 40),
        levels=rng.integers(-60, 60, (4, 4)).astype(np.int8),
        step=np.float32(0.01),
        packed=rng.integers(0, 256, (2, 3, 8)).astype(np.uint8),
        scales=floats(0.1, 0.2, 0.3, 0.1, 0.2, 0.3),
        zeros=np.uint8([0x78, 0x09, 0x6A, 0x07]),
        nibbles=rng.integers(-8, 8, (4, 2)).astype(ml_dtypes.int4),
        blocks=floats(0.1, 0.2, 0.3, 0.4).reshape(2, 2),
    )


FAMILIES = {
    family.__name__: family
    for family in (
        *(elementwise, sizes, shapes, indexing, images),
        *(recurrent, control, defined_by_onnx, quantised, onnx_runtimes_own),
    )
}
