"""Finding likely label errors, by leave-one-out ridge regression on a frozen backbone's features."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lenet.data.split import Split
from lenet.logs import logger
from lenet.training.feature_cache import FeatureCache

BLOCK_SIZE = 1000  # images that are solved together; the cost is cubic in this, and linear in the blocks
MAX_LABEL_PROBABILITY = 0.1


def find_suspected_labels(cache: FeatureCache, classes: tuple[str, ...]) -> list[dict[str, Any]]:
    """Return the images whose label the other images contradict, the likeliest errors first."""
    split = cache.store.split
    order = np.argsort(split.labels, kind="stable")
    block_size = max(BLOCK_SIZE, min(20 * len(classes), 4 * BLOCK_SIZE))  # many classes need larger blocks
    block_count = math.ceil(len(split) / block_size)
    suspects = []
    for indices in (order[start::block_count] for start in range(block_count)):  # stratified by class
        labels = torch.from_numpy(split.labels[indices])
        probabilities = predict_leave_one_out(
            cache.load_features(torch.tensor(indices)).cpu(), labels, len(classes)
        )
        confidence, predictions = probabilities.max(1)
        label_probabilities = probabilities.gather(1, labels[:, None])[:, 0]
        has_peers = labels.bincount()[labels] > 1  # an image cannot be judged without others of its class
        is_suspect = (predictions != labels) & (label_probabilities < MAX_LABEL_PROBABILITY) & has_peers
        for row in is_suspect.nonzero()[:, 0].tolist():
            suspect = {
                "index": int(indices[row]),
                "label": classes[labels[row]],
                "predicted": classes[predictions[row]],
            }
            suspects.append(
                (float(label_probabilities[row]), suspect | {"confidence": round(float(confidence[row]), 4)})
            )
    return [suspect for _, suspect in sorted(suspects, key=lambda pair: pair[0])]


def predict_leave_one_out(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return each image's probabilities under a ridge regression that is fitted to the other images."""
    features = features - features.mean(0)
    kernel = features @ features.T
    kernel = kernel / kernel.diag().mean().clamp(min=1e-12) + 1  # adding 1 fits an intercept
    inverse = torch.linalg.inv(kernel + torch.eye(len(labels)))
    targets = torch.nn.functional.one_hot(labels, class_count).float()
    scores = targets - inverse @ targets / inverse.diag()[:, None]  # the closed form: no refitting
    temperature = min(
        np.geomspace(0.03, 1, 20), key=lambda t: float(torch.nn.functional.cross_entropy(scores / t, labels))
    )
    return (scores / temperature).softmax(1)


def describe_suspects(
    suspects: list[dict[str, Any]] | None, train: Split
) -> tuple[list[dict] | None, Split | None]:
    """Return the report's rows, and the first few images."""
    if suspects is None:
        return None, None
    rows = [{"image": train.identify_image(suspect["index"]), **suspect} for suspect in suspects]
    indices = np.array([row.pop("index") for row in rows], int)
    if rows:
        logger.warning(
            f"{len(rows):,} training image(s) may be mislabelled: see suspected_labels in the report."
        )
    return rows, train[indices[:6]]
