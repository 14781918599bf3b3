"""Read a folder of images, one subfolder a class, as people's cameras and editors save them."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError


class Photos(NamedTuple):
    pixels: list[np.ndarray]
    labels: np.ndarray
    classes: list[str]


def read_folder(folder: Path, size: int) -> Photos:
    """Every image at any depth of each subfolder. What is left out is named on standard error."""
    if not folder.is_dir():
        sys.exit(f"{folder} is not a folder. Pass one that has a subfolder for each class.")
    classes: dict[str, list[np.ndarray]] = {}
    for entry in sorted(folder.iterdir()):
        if not entry.is_dir():
            skip(entry, "it is not in a class's subfolder")
        elif entry.name.startswith("."):
            skip(entry, "it is hidden")
        elif images := read_class(entry, size):
            classes[entry.name] = images
        else:
            skip(entry, "it holds no images")
    if len(classes) < 2:
        sys.exit(
            f"{folder} needs at least two subfolders with images, one for each class, but has "
            f"{len(classes)}."
        )
    for name, images in classes.items():
        if len(images) < 2:
            sys.exit(f"{folder / name} has one image. Add another, so that one can be held out.")
    labels = np.repeat(np.arange(len(classes)), [len(images) for images in classes.values()])
    return Photos([image for images in classes.values() for image in images], labels, [*classes])


def read_class(folder: Path, size: int) -> list[np.ndarray]:
    images = []
    for path in sorted(path for path in folder.rglob("*") if not path.is_dir()):
        if any(part.startswith(".") for part in path.relative_to(folder).parts):
            skip(path, "it is hidden")  # such as a viewer's thumbnails, which repeat the photos
            continue
        try:
            images.append(read_image(path, size))
        except UnidentifiedImageError:
            skip(path, "it is not an image, or not of a kind that Pillow reads")
        except Exception as error:  # Pillow's decoders raise many types for a damaged file.
            skip(path, f"it cannot be read ({error})")
    return images


def read_image(path: Path, size: int) -> np.ndarray:
    """The middle square, upright and on white, as RGB bytes of shape (size, size, 3)."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    opaque = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return np.asarray(ImageOps.fit(opaque, (size, size)))


def skip(path: Path, reason: str) -> None:
    print(f"Skipped {path}: {reason}.", file=sys.stderr)
