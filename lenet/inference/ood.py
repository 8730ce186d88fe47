"""Out-of-distribution detection, by the cosine between an image's features and a principal subspace."""

import base64

import numpy as np

MAX_COMPONENTS = 32
MIN_IMAGES_PER_COMPONENT = 8  # so that the subspace does not reproduce single images
FOLD_COUNT = 5
FALSE_ALARM_RATE = 0.01


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def decode_components(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f2").astype(np.float32)


def compute_similarities(features: np.ndarray, components: np.ndarray) -> np.ndarray:
    """Return the length of each unit feature vector's projection onto the subspace."""
    # einsum uses no BLAS threads, which would compete with the network's.
    projections = np.einsum("nd,kd->nk", normalize_rows(features), components.reshape(-1, features.shape[1]))
    return np.linalg.norm(projections, axis=1)


def compute_coefficients(gram: np.ndarray, count: int) -> np.ndarray:
    """Return the first `count` principal components, as combinations of the Gram matrix's vectors."""
    values, vectors = np.linalg.eigh(gram)
    return vectors[:, -count:] / np.sqrt(values[-count:].clip(1e-4))


def fit_detector(features: np.ndarray) -> tuple[str, float]:
    """Return the encoded principal components, and a threshold from cross-validation."""
    count = min(MAX_COMPONENTS, len(features) // MIN_IMAGES_PER_COMPONENT)
    if not count:
        return "", 0.0
    features = normalize_rows(features)
    gram = features @ features.T
    similarities = []
    for fold in range(FOLD_COUNT):
        is_held_out = np.arange(len(features)) % FOLD_COUNT == fold
        coefficients = compute_coefficients(gram[~is_held_out][:, ~is_held_out], count)
        similarities.append(np.linalg.norm(gram[is_held_out][:, ~is_held_out] @ coefficients, axis=1))
    components = compute_coefficients(gram, count).T @ features
    threshold = np.quantile(np.concatenate(similarities), FALSE_ALARM_RATE)
    return base64.b64encode(components.astype("<f2").tobytes()).decode(), float(threshold)
