"""predict.py --plot: the network's input, a saliency map, the probabilities and the feature maps."""

import math
import os
from collections.abc import Sequence

import matplotlib
import numpy as np

from lenet.errors import UserError
from lenet.evaluation.metrics import convert_to_logits
from lenet.evaluation.plots.page import BLUE, GREY, Page, make_mosaic, open_page
from lenet.images.decode import ImageLike, open_image
from lenet.images.framing import Framer
from lenet.images.geometry import get_border
from lenet.images.preprocessing import convert_to_grayscale
from lenet.inference.predictor import Predictor
from lenet.logs import logger

MAX_IMAGES = 24  # images on a contact sheet


def draw_predictions(images: Sequence[ImageLike], predictor: Predictor, framer: Framer) -> bytes:
    if not len(images):
        raise UserError("there are no images to plot.")
    if len(images) > MAX_IMAGES:
        logger.info(f"The contact sheet shows the first {MAX_IMAGES} of {len(images)} images.")
    images = images[:MAX_IMAGES]
    texts = [*map(get_image_name, images), *predictor.classes]
    if len(images) == 1:
        layers = read_feature_maps(predictor, framer.read_image(images[0]))
        with open_page(14, 7.6 if layers else 4.3, texts) as page:
            draw_image_row(page, 0.4, 0.2, 2.9, images[0], predictor, framer)
            for index, maps in enumerate(layers):
                lowest = maps.min(axis=(1, 2), keepdims=True)
                brightness = (maps - lowest) / np.ptp(maps, axis=(1, 2), keepdims=True).clip(1e-6)
                tiles = make_mosaic(matplotlib.colormaps["viridis"](brightness)[..., :3], 2)
                title = "Convolution {}: {} feature maps of {}×{}".format(index + 1, *maps.shape)
                page.add_image(0.4 + 6.38 * index, 4.6, 6.1, 2.8, tiles, title=title)
            return page.render_png()
    column_count = 1 if len(images) < 4 else 2
    with open_page(
        7.6 * column_count + 0.3, 2.3 * math.ceil(len(images) / column_count) + 0.2, texts
    ) as page:
        for index, image in enumerate(images):
            draw_image_row(
                page,
                0.3 + index % column_count * 7.6,
                0.1 + index // column_count * 2.3,
                1.45,
                image,
                predictor,
                framer,
            )
        return page.render_png()


def get_image_name(image: ImageLike) -> str:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else "image"


def read_feature_maps(predictor: Predictor, pixels: np.ndarray) -> list[np.ndarray]:
    """Return those of the first two convolutions. An ONNX file shows none."""
    if (net := predictor.engine.get_network()) is None:
        return []
    from lenet.networks import introspection

    return introspection.extract_feature_maps(
        net, predictor.metadata.preprocessing.make_inputs(pixels[None])
    )[:2]


def draw_image_row(
    page: Page, left: float, top: float, side: float, source: ImageLike, predictor: Predictor, framer: Framer
) -> None:
    """Draw one image's row of four panels, each `side` inches high."""
    is_large = side > 2
    pixels = framer.read_image(source)
    framed = framer.frame and framer.framed_flags[-1]
    with open_image(source, min_size=400) as image:
        width, height = (max(8, round(400 * length / max(image.size))) for length in image.size)
        photo = image.resize((width, height)).convert("RGB")
    [prediction] = predictor.predict_pixels([pixels])
    probabilities = prediction.probabilities
    order = np.argsort(-probabilities)[: 10 if is_large else 5]

    answer = f"{page.format_label(predictor.classes[order[0]], 24)} ({probabilities[order[0]]:.1%})"
    if prediction.out_of_distribution:
        answer += ", out of distribution"
    page.add_text(
        left,
        top + 0.3,
        f"{page.format_label(get_image_name(source), 36)}: {answer}",
        size=20 if is_large else 12,
    )
    top += 0.9 if is_large else 0.62
    lefts = [left + side * 1.1 * column for column in range(4)]
    titles = ("Image", "Input, framed" if framed else "Network's input", "What drove it", "Probabilities")
    for x, title in zip(lefts, titles, strict=True):
        page.add_text(x, top - 0.1, title, size=13 if is_large else 9, color="black" if is_large else GREY)

    page.add_image(lefts[0], top, side, side, np.asarray(photo), interpolation="auto")
    page.add_image(lefts[1], top, side, side, predictor.convert_color(pixels))
    axes = page.add_image(lefts[2], top, side, side, convert_to_grayscale(pixels))
    axes.imshow(
        compute_saliency(pixels, order[0], predictor),
        cmap="inferno",
        alpha=0.6,
        vmin=0,
        vmax=1,
        interpolation="bilinear",
    )

    axes = page.add_axes(lefts[3] + 1.15, top, side - 0.3, side)
    axes.barh(range(len(order)), probabilities[order], color=BLUE)
    for index, i in enumerate(order):
        axes.text(-0.03, index, page.format_label(predictor.classes[i], 14), ha="right", va="center", size=10)
        axes.text(probabilities[i] + 0.03, index, f"{probabilities[i]:.1%}", va="center", size=10)
    axes.set(xlim=(0, 1.25), ylim=(max(len(order), 5) - 0.5, -0.5))
    axes.set_axis_off()


def compute_saliency(pixels: np.ndarray, class_index: int, predictor: Predictor) -> np.ndarray:
    """Occlude each patch in turn, and measure the drop in one class's logit. Return H×W values in [0, 1]."""
    size = len(pixels)
    patch, stride = size // 4, max(1, size // (16 if size <= 64 else 8))
    starts = np.arange(stride - patch, size, stride)[:, None]
    spans = (starts <= np.arange(size)) & (starts + patch > np.arange(size))
    masks = (spans[:, None, :, None] & spans[None, :, None, :]).reshape(-1, size, size)
    # In the background's own colour. On a plain background, any other would be a new shape.
    covered = np.where(masks[..., None], np.median(get_border(pixels), axis=0).astype(np.uint8), pixels)
    # Unlike a probability, a logit does not saturate.
    logits = convert_to_logits(predictor.compute_probabilities(np.concatenate([pixels[None], covered])))[
        :, class_index
    ]
    drops = np.tensordot(logits[0] - logits[1:], masks, 1).clip(0)
    return drops / max(drops.max(), 1e-6)
