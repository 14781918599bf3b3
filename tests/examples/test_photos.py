"""The photos example, and its reader on files as cameras and editors save them."""

import re
import subprocess
import sys

import numpy as np
import pytest

from tests.conformance.checks import run_stock
from tests.support import ROOT

pytestmark = pytest.mark.examples

BACKBONE = "facebook/dinov2-small"
SIZE, ORIENTATION = 56, 0x0112
SHAPES = ("circle", "square", "stripes")


def drawing(shape, random):
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (96, 72), "white")
    pen, colour = ImageDraw.Draw(image), tuple(random.integers(160, size=3))
    x, y, side = random.integers((16, 4, 28), (36, 24, 44))
    if shape == "stripes":
        for top in range(y % 12, 72, 12):
            pen.rectangle((0, top, 96, top + 4), colour)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)((x, y, x + side, y + side), colour)
    return image


def save_variants(image, folder):
    """Save a black and white `image` in ways that look the same in a viewer."""
    from PIL import Image, ImageOps

    grey = image.convert("L")
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    image.rotate(90, expand=True).save(folder / "turned.JPG", exif=exif, quality=95)
    grey.save(folder / "grey.bmp")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 255 + 200).save(folder / "deep.png")
    image.convert("CMYK").save(folder / "print.tiff")
    for mode in ("RGBA", "LA"):
        ink = Image.new(mode, image.size, "black")
        ink.putalpha(ImageOps.invert(grey))
        ink.save(folder / f"{mode}.png")
    palette = Image.fromarray((np.asarray(grey) > 127).astype(np.uint8)).convert("P")
    palette.putpalette([0, 0, 0, 255, 0, 0])
    palette.save(folder / "palette.gif", transparency=1)
    image.save(folder / "no suffix", "webp", lossless=True)


@pytest.fixture
def image_folder(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import image_folder

    return image_folder


def test_rotation_greyscale_and_transparency_are_read_as_a_viewer_shows_them(
    image_folder, tmp_path
):
    from PIL import Image

    expected = np.full((SIZE, SIZE, 3), 255, np.uint8)
    expected[:16, :32] = 0
    save_variants(Image.fromarray(expected), tmp_path)
    for path in tmp_path.iterdir():
        pixels = image_folder.read_image(path, SIZE)
        np.testing.assert_allclose(pixels.astype(int), expected, atol=4, err_msg=path.name)


@pytest.mark.parametrize(
    ("counts", "message"),
    [({}, "at least two"), ({"a": 2, "b": 0}, "has 1"), ({"a": 2, "b": 1}, "b has one image")],
)
def test_too_few_images_are_refused(image_folder, tmp_path, counts, message):
    for name, count in counts.items():
        (tmp_path / name).mkdir()
        for number in range(count):
            drawing("circle", np.random.default_rng(0)).save(tmp_path / name / f"{number}.png")
    with pytest.raises(SystemExit, match=message):
        image_folder.read_folder(tmp_path, SIZE)


@pytest.mark.parametrize(
    ("backend", "layers"),
    [("onnxruntime", 2), pytest.param("executorch", 12, marks=pytest.mark.slow)],
)
def test_it_learns_a_folder_and_names_what_it_skips(image_folder, tmp_path, backend, layers):
    from transformers import Dinov2Config, Dinov2Model

    settings, _ = Dinov2Config.get_config_dict(BACKBONE)
    config = Dinov2Config(**settings | {"num_hidden_layers": layers})
    model = Dinov2Model.from_pretrained(BACKBONE, config=config)
    model.save_pretrained(tmp_path / "backbone")
    photos, random = tmp_path / "photos", np.random.default_rng(0)
    for shape in SHAPES:
        (photos / shape / "more").mkdir(parents=True)
        for number in range(22):
            drawing(shape, random).save(photos / shape / f"{number}.jpg")
        save_variants(drawing(shape, random), photos / shape / "more")
    whole = (photos / "circle" / "0.jpg").read_bytes()
    strays = {"notes.txt": b"text", "empty.png": b"", "cut.jpg": whole[:-200], "._0.jpg": whole}
    for name, content in strays.items():
        (photos / "circle" / name).write_bytes(content)
    (photos / "loose.jpg").write_bytes(whole)
    (photos / "nothing yet").mkdir()

    command = [sys.executable, ROOT / "examples" / "photos.py", "photos", "--model", "backbone"]
    command += ["--size", str(SIZE), "--backend", backend, "--output", "out"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
    skipped = re.findall(r"Skipped photos/(?:circle/)?([^:]+):", done.stderr)
    assert sorted(skipped) == sorted([*strays, "loose.jpg", "nothing yet"])
    assert "72 images to train on and 18 held out" in done.stdout
    assert 4 <= done.stdout.split("last block too")[1].count("epoch") < 30
    assert float(re.search(r"with the last block ([\d.]+)%", done.stdout)[1]) > 80
    assert (tmp_path / "photos.png").read_bytes().startswith(b"\x89PNG")

    names = (tmp_path / "out" / "labels.txt").read_text().split()
    fresh = []
    for shape in SHAPES * 5:
        drawing(shape, random).save(tmp_path / "new.png")
        fresh.append(image_folder.read_image(tmp_path / "new.png", SIZE))
    (path,) = (tmp_path / "out").glob("model.*")
    (logits,) = run_stock(path, {"pixels": np.stack(fresh).astype(np.float32)})
    assert np.mean(np.take(names, logits.argmax(1)) == SHAPES * 5) >= 0.8
