"""A classifier's results on a test set."""

import platform
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lenet import files
from lenet.data.split import Split
from lenet.data.training_hashes import find_record
from lenet.errors import UserError
from lenet.evaluation import metrics
from lenet.inference.predictor import Predictor, read_framed
from lenet.logs import logger
from lenet.serialization.metadata import ModelMetadata
from lenet.serialization.migrations import list_legacy_splits
from lenet.text import format_list

SMALL_TEST_SET = 1000  # with fewer images, the accuracy is uncertain by several points
CHUNK_SIZE = 250  # images that are read at once


@dataclass(frozen=True)
class TrainingResult:
    history: list[dict[str, float]] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    suspected_labels: list[dict[str, Any]] | None = None
    suspected_images: Split | None = None  # the first few, for the plot


class Report(dict[str, Any]):
    """The content of Lenet.json. A notebook shows it as Lenet.png."""

    def __init__(self, predictor: Predictor, test: Split, framing: bool, result: TrainingResult) -> None:
        self.predictor = predictor
        self.test = test
        self.result = result
        self.framer = predictor.make_framer(framing)
        chunks = (test[start : start + CHUNK_SIZE] for start in range(0, len(test), CHUNK_SIZE))
        batches = (
            (predictor.compute_probabilities(read_framed(chunk, self.framer)), chunk.labels)
            for chunk in chunks
        )
        with predictor.engine.limit_threads():
            self.outcomes = metrics.collect_outcomes(batches)
        self.framer.log_summary()
        super().__init__(
            made_by=files.SIGNATURE,
            **metrics.compute_metrics(self.outcomes, predictor.classes, len(np.unique(test.hashes))),
            **self.measure_overlap(),
            network=predictor.metadata.network,
            parameters=predictor.metadata.parameters,
            history=result.history,
            settings=result.settings | {"test data": test.fingerprint},
            versions={
                "lenet": files.VERSION,
                **predictor.engine.get_versions(),
                "python": platform.python_version(),
            },
            mistakes=[self.describe_image(index) for index in self.outcomes.find_misclassified().tolist()],
            suspected_labels=result.suspected_labels,
        )

    def measure_overlap(self) -> dict[str, Any]:
        """An incomplete record can show an overlap with the training images, but not the absence of one."""
        record = find_record(self.predictor.metadata.run)
        is_seen = np.isin(self.test.hashes, record.hashes if record else [])
        if not (record and (record.is_complete or is_seen.any())):
            return {"seen_in_training": None, "unseen_accuracy": None}
        is_correct = (self.outcomes.predictions == self.test.labels)[~is_seen]
        return {
            "seen_in_training": int(is_seen.sum()),
            "unseen_accuracy": float(is_correct.mean()) if len(is_correct) else None,
        }

    def describe_image(self, index: int) -> dict[str, Any]:
        return {
            "image": self.test.identify_image(index),
            "label": self.predictor.classes[self.outcomes.labels[index]],
            "predicted": self.predictor.classes[self.outcomes.predictions[index]],
            "confidence": round(float(self.outcomes.confidence[index]), 4),
        }

    def format_headline(self) -> str:
        notes = [f"calibration error {self['calibration_error']:.3f}"]
        if self["top5_accuracy"] is not None:
            notes.append(f"top-5 accuracy {self['top5_accuracy']:.2%}")
        if self["test_pictures"] < SMALL_TEST_SET:
            notes.append("95% interval {:.0%} to {:.0%}".format(*self["accuracy_interval"]))
        if metrics.is_imbalanced(np.bincount(self.test.labels)):
            notes.append(f"balanced accuracy {self['balanced_accuracy']:.2%}")
            notes.append(f"always guessing the commonest class scores {self['guessing_accuracy']:.2%}")
        return f"{self['accuracy']:.2%} accuracy on {len(self.test):,} test images ({'; '.join(notes)})"

    def list_caveats(self) -> list[str]:
        lines = []
        if len(present := [name for name, count in self["per_class_count"].items() if count]) == 1:
            lines.append(f"The test set has only one class, {present[0]}, so its labels may be placeholders.")
        if self["seen_in_training"]:
            accuracy = self["unseen_accuracy"]
            remainder = (
                "That is all of them."
                if accuracy is None
                else f"Without them the accuracy is {accuracy:.2%}."
            )
            lines.append(
                f"{self['seen_in_training']:,} of the test images are also training images. {remainder}"
            )
        if missed := [name for name, recall in self["recall"].items() if recall == 0]:
            lines.append(f"Never predicted correctly: {format_list(missed)}.")
        if not self["beats_guessing"]:
            lines.append("This is no better than guessing, as far as these test images can tell.")
        return lines

    def __repr__(self) -> str:
        return " ".join([self.format_headline() + ".", *self.list_caveats()])

    def png(self) -> bytes:
        from lenet.evaluation.plots.report import draw_report

        return draw_report(self)

    def _repr_png_(self) -> bytes:
        return self.png()


def select_unseen_images(images: Split, directory: str, metadata: ModelMetadata) -> Split:
    """Return the images that may be scored, of a directory that marks no test images."""
    if record := find_record(metadata.run):
        is_seen = np.isin(images.hashes, record.hashes)
        if is_seen.all():
            raise UserError(
                f"these weights were trained on every image in {directory}. Score them on others."
            )
        if is_seen.any():
            logger.info(
                f"Left out the {is_seen.sum():,} images in {directory} that these weights were trained on."
            )
        return images[~is_seen]
    test_mask = images.select_test_images()
    for train_indices, test_indices in [(~test_mask, test_mask), *list_legacy_splits(images)]:
        if images[train_indices].fingerprint == metadata.trained_on:
            logger.info(f"These weights were trained on {directory}: scoring the part that was held out.")
            return images[test_indices]
    training_count = int(metadata.trained_on.partition(" ")[0] or 0)
    if (
        abs((~test_mask).sum() - training_count) <= 0.05 * training_count
        or images.fingerprint == metadata.trained_on
    ):
        raise UserError(
            f"{directory} looks like these weights' training set, and this machine has no record of which "
            "images they saw. Train again, or put new images in a subdirectory named `test`."
        )
    logger.warning(
        f"Scoring every image in {directory}. Any that these weights were trained on inflate the score."
    )
    return images
