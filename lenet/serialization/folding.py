"""Folding the training aids in a state_dict into ordinary weights and biases.

Two linear maps in a row are one linear map, so the result computes the same function in eval mode.
"""

from typing import Any

WHITENED_WEIGHT = "parametrizations.weight.original"
WHITENING_MATRIX = "parametrizations.weight.0.whitening"
NORM_EPSILON = 1e-5


def find_layers(state: dict[str, Any], suffix: str) -> list[str]:
    """Return the names of the layers that have the key `suffix`."""
    return [key.removesuffix(f".{suffix}") for key in state if key.endswith(f".{suffix}")]


def fold_state_dict(aided_state: dict[str, Any]) -> dict[str, Any]:
    """Return a state_dict for the network as it is written. One without aids is returned unchanged."""
    state = dict(aided_state)
    for layer in find_layers(state, WHITENING_MATRIX):
        weight = state.pop(f"{layer}.{WHITENED_WEIGHT}")
        matrix = state.pop(f"{layer}.{WHITENING_MATRIX}")
        state[f"{layer}.weight"] = (weight.flatten(1) @ matrix).reshape(weight.shape)
    for layer in find_layers(state, "aid_scaler.mean"):
        weight = state[f"{layer}.weight"] / state.pop(f"{layer}.aid_scaler.deviation")
        state[f"{layer}.weight"] = weight
        state[f"{layer}.bias"] = state[f"{layer}.bias"] - weight @ state.pop(f"{layer}.aid_scaler.mean")
    for layer in find_layers(state, "aid_norm.running_mean"):
        prefix = f"{layer}.aid_norm."
        norm = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
        scale = norm["weight"] * (norm["running_var"] + NORM_EPSILON).rsqrt()
        weight = state[f"{layer}.weight"]
        state[f"{layer}.weight"] = weight * scale.view(-1, *[1] * (weight.ndim - 1))
        state[f"{layer}.bias"] = (state[f"{layer}.bias"] - norm["running_mean"]) * scale + norm["bias"]
    return aided_state if state.keys() == aided_state.keys() else state
