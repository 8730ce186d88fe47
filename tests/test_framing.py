import json
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, make_stripes, run_predict, run_train
from PIL import Image, ImageDraw

import lenet
from lenet.images.framing import Frame, Framer
from lenet.images.preprocessing import THUMBNAIL

LETTERS = {  # a pen's path through a unit square
    "L": [(0.2, 0), (0.2, 1), (0.8, 1)],
    "O": [(0.1, 0), (0.9, 0), (0.9, 1), (0.1, 1), (0.1, 0)],
    "Z": [(0.1, 0), (0.9, 0), (0.1, 1), (0.9, 1)],
}


def draw_letter(letter, size, corner, height, pen, ink, paper, wobble=0):
    image = Image.new("RGBA" if len(paper) == 4 else "RGB", size, paper)
    points = (np.array(LETTERS[letter]) + wobble) * height + corner
    ImageDraw.Draw(image).line([*map(tuple, points)], ink, pen, joint="curve")
    return image


def make_mnist_like(count, seed):
    random, labels = np.random.default_rng(seed), np.arange(count) % 3
    images = [
        draw_letter(
            letter,
            (128, 128),
            (26, 26),
            76,
            13,
            "white",
            (0, 0, 0),
            random.normal(0, 0.02, (len(LETTERS[letter]), 2)),
        )
        for letter in np.array([*LETTERS])[labels]
    ]
    return np.stack(
        [image.convert("L").resize((32, 32), Image.Resampling.BILINEAR) for image in images]
    ), labels


@pytest.fixture(scope="module")
def classifier():
    data = lenet.Dataset.from_arrays(*make_mnist_like(150, 0), *make_mnist_like(30, 1), classes=[*LETTERS])
    return lenet.fit(lenet.LeNet(3), data, epochs=8)


def add_shadow(image):
    light = np.linspace(0.45, 1, image.width)[:, None]
    grain = np.random.default_rng(0).normal(0, 4, (image.height, image.width, 1))
    return Image.fromarray((np.asarray(image) * light + grain).clip(0, 255).astype(np.uint8))


STYLES = {
    "black on white": lambda c: draw_letter(c, (300, 300), (60, 60), 180, 16, "black", (255, 255, 255)),
    "thin, small, off centre": lambda c: draw_letter(
        c, (800, 500), (560, 60), 110, 2, "blue", (255, 250, 200)
    ),
    "chalk": lambda c: draw_letter(c, (400, 300), (40, 90), 150, 6, "white", (30, 80, 50)),
    "white on nothing": lambda c: draw_letter(c, (200, 200), (20, 20), 90, 6, "white", (255, 255, 255, 0)),
    "uneven light": lambda c: add_shadow(
        draw_letter(c, (1200, 900), (300, 200), 380, 9, "navy", (230, 225, 215))
    ),
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("letter", LETTERS)
def test_framed_drawing_resembles_training_image(classifier, style, letter):
    image = STYLES[style](letter)
    ideal = make_mnist_like(3, 2)[0][[*LETTERS].index(letter)]
    framed = Framer(classifier.metadata.frame, THUMBNAIL).read_image(image)
    assert np.corrcoef(framed[..., 0].ravel(), ideal.ravel())[0, 1] > 0.8
    assert next(iter(classifier.predict(image))) == letter


def test_frame_is_stored_logged_and_optional(classifier):
    classifier.save("Lenet.pth")
    STYLES["chalk"]("Z").save("z.png")
    Image.fromarray(make_mnist_like(3, 5)[0][2]).save("plain.png")
    framed, unframed = run_predict("z.png"), run_predict("z.png", "--no-framing")
    assert (framed.err.count("Framed 1 "), unframed.err) == (1, "")
    assert framed.out.startswith("z.png: Z")
    assert framed.out != unframed.out
    assert run_predict("plain.png") == run_predict("plain.png", "--no-framing")


def test_blank_page_gives_blank_input(classifier):
    assert (
        not Framer(classifier.metadata.frame, THUMBNAIL).read_image(Image.new("RGB", (90, 60), "white")).any()
    )


def test_object_on_colored_background_is_segmented():
    sample = lenet.load_data("sample")
    frame = Frame.estimate_from(sample.train.pixels)
    assert np.mean([frame.accepts_image(image) for image in sample.test.pixels]) > 0.98
    trousers = sample.test.pixels[sample.test.labels == 1][0, ..., 0]
    photo = Image.new("RGB", (400, 400), (190, 150, 110))
    photo.paste((30, 40, 90), (80, 60), Image.fromarray(trousers > 40).resize((260, 260)))
    assert (
        np.corrcoef(Framer(frame, THUMBNAIL).read_image(photo)[..., 0].ravel(), trousers.ravel())[0, 1] > 0.85
    )


@pytest.mark.parametrize(
    ("box", "low", "high"), [((500, 200, 700, 400), 0.8, 0.95), ((150, 250, 1050, 350), 7, 11)]
)
def test_aspect_ratio_moves_towards_training_set(box, low, high):
    """A square narrows like the sample's tops. A plank is like nothing there, and stays a plank."""
    photo = Image.new("RGB", (1200, 600), (190, 150, 110))
    photo.paste((30, 40, 90), box)
    mask = (
        Framer(Frame.estimate_from(lenet.load_data("sample").train.pixels), THUMBNAIL).read_image(photo)[
            ..., 0
        ]
        > 60
    )
    assert low < mask.any(axis=0).sum() / mask.any(axis=1).sum() < high


def test_variable_position_gives_no_frame():
    assert Frame.estimate_from(make_stripes(60, 3)[0]) is None
    dots = np.zeros((60, 32, 32, 3), np.uint8)
    dots[::2, 4:10, 4:10] = dots[1::2, 20:26, 20:26] = 255
    assert Frame.estimate_from(dots) is None
    assert "Framed" not in run_predict(ROOT / "data/sneaker.png", "--pretrained").err


def test_test_only_applies_framing(classifier, tmp_path):
    classifier.save("Lenet.pth")
    for letter in LETTERS:
        (tmp_path / "mine" / letter).mkdir(parents=True)
        for name, style in STYLES.items():
            style(letter).save(f"mine/{letter}/{name}.png")
    assert "100.00% accuracy on 15 " in run_train("--test-only", "--data", "mine").out


def make_eggs(count, light, seed):
    """Size is the class."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 3
    images = []
    for label in labels:
        image = Image.new("RGB", (64, 64), (225, 225, 225))
        (x, y), half = 32 + random.uniform(-1, 1, 2), 16 + 3.5 * label + random.uniform(-0.5, 0.5)
        ImageDraw.Draw(image).ellipse((x - 0.76 * half, y - half, x + 0.76 * half, y + half), (170, 115, 70))
        images.append(np.asarray(image) * light + random.normal(0, 2, (64, 64, 1)))
    return np.clip(images, 0, 255).astype(np.uint8), labels


def test_frame_that_erases_class_is_discarded():
    data = lenet.Dataset.from_arrays(*make_eggs(150, 1, 0), *make_eggs(30, 1, 1))
    assert Frame.estimate_from(data.train.pixels)
    trained = lenet.fit(lenet.LeNet(3), data, epochs=30)
    assert trained.metadata.frame is None
    assert trained.evaluate(data)["accuracy"] == 1


@pytest.mark.parametrize("light", [0.9, 0.7, 1.12, np.array([1, 0.9, 0.8]), np.linspace(0.7, 1, 64)[:, None]])
def test_lighting_change_does_not_trigger_framing(light):
    frame = Frame.estimate_from(make_eggs(90, 1, 0)[0])
    assert all(frame.accepts_image(image) for image in make_eggs(9, light, 1)[0])
    assert not frame.accepts_image(255 - make_eggs(1, light, 1)[0][0])


def test_training_scoring_and_prediction_agree(tmp_path):
    for part, (pixels, labels) in {"train": make_mnist_like(90, 0), "test": make_mnist_like(120, 1)}.items():
        for number, (image, letter) in enumerate(zip(pixels, np.array([*LETTERS])[labels], strict=True)):
            (tmp_path / "d" / part / letter).mkdir(parents=True, exist_ok=True)
            odd = part == "test" and number < 3
            (STYLES["thin, small, off centre"](letter) if odd else Image.fromarray(image)).save(
                f"d/{part}/{letter}/{number}.png"
            )
    assert "100.00% accuracy on 120" in run_train("--data", "d", "--epochs", 8).out
    assert "100.00% accuracy on 120" in run_train("--data", "d", "--test-only").out
    answers = [json.loads(line) for line in run_predict("d/test", "--json").out.splitlines()]
    assert all(Path(row["path"]).parent.name == row["label"] for row in answers)
    assert "100.00% accuracy" not in run_train("--data", "d", "--test-only", "--no-framing").out
