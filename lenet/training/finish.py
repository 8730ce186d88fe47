"""The last changes to a trained network, and the metadata that is derived from it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from lenet.data import training_hashes
from lenet.data.split import Split
from lenet.errors import UserError
from lenet.evaluation.classifier import Classifier
from lenet.images.framing import Frame
from lenet.images.preprocessing import LUMA
from lenet.inference.engines import TorchEngine
from lenet.inference.ood import fit_detector
from lenet.inference.predictor import Predictor
from lenet.logs import logger
from lenet.networks import introspection
from lenet.networks.introspection import compute_logits, reproduces_logits
from lenet.networks.transfer import Transfer
from lenet.serialization.metadata import ModelMetadata
from lenet.training.aids import TrainingAids
from lenet.training.feature_cache import MAX_SAMPLE_SIZE, FeatureCache
from lenet.training.loaders import ImageStore
from lenet.training.plan import Plan

MIN_FRAMED_RETENTION = 0.7  # the fraction of its lead over chance that a network must keep on framed images


def build_classifier(
    aids: TrainingAids, plan: Plan, metadata: ModelMetadata, temperature: float, trained: set[Tensor]
) -> tuple[Classifier, float]:
    """Fold the aids and `temperature` into the `trained` parameters. Also return the applied temperature."""
    probe = introspection.make_probe_inputs(plan.preprocessing)
    expected = compute_logits(introspection.copy_network(aids.net).cpu(), probe)
    aids.fold_aids()
    net = introspection.copy_network(aids.net).cpu()
    if not reproduces_logits(net, probe, expected):
        raise UserError("folding the training aids changed the logits, so nothing was saved. Try --no-aids.")
    trained_names = {name for name, parameter in aids.net.named_parameters() if parameter in trained}
    temperature = fold_temperature(net, probe, temperature, trained_names)
    if metadata.grey and plan.recipe.aids:
        fold_grayscale_conversion(net, probe, trained_names)
    aids.net.load_state_dict(net.state_dict())
    frozen_names = {
        name for name, parameter in plan.original.named_parameters() if not parameter.requires_grad
    }
    for name, parameter in net.named_parameters():
        parameter.requires_grad_(name not in frozen_names)

    # The first trained tensor names the run, because it outlasts a new last layer.
    run_id = training_hashes.compute_run_id(
        next(p for name, p in net.named_parameters() if name in trained_names)
    )
    training_hashes.add_record(run_id, plan.record)
    engine = TorchEngine(net, plan.preprocessing, plan.device)
    train = plan.data.train
    holdout = plan.data.validation or train[plan.calibration_mask] or train
    frame = select_frame(Predictor(metadata, engine), train, holdout)
    return Classifier(replace(metadata, run=run_id, frame=frame), engine), temperature


def add_detector(metadata: ModelMetadata, plan: Plan, cache: FeatureCache | None) -> ModelMetadata:
    """Fit the out-of-distribution detector of a Transfer network."""
    if not (cache and isinstance(plan.original, Transfer)):
        return metadata
    if plan.recipe.finetune or not cache.tables:  # the cached features are stale or missing
        store = ImageStore(plan.data.train.sample_images(MAX_SAMPLE_SIZE), plan.preprocessing, plan.device)
        cache = FeatureCache(store, cache.net, cache.head, cache.normalize)
    components, min_similarity = fit_detector(cache.sample_features().cpu().numpy())
    return replace(metadata, components=components, min_similarity=min_similarity)


@torch.no_grad()
def fold_temperature(net: nn.Module, probe: Tensor, temperature: float, trained_names: set[str]) -> float:
    """Divide the last layer, and so the logits, by `temperature`. Return the temperature that was applied."""
    if temperature == 1:
        return temperature
    parameters = [
        parameter
        for call in introspection.trace_network(net, probe).layers[-1:]
        for name, parameter in call.module.named_parameters(call.name)
        if name in trained_names  # a frozen parameter must not change
    ]
    if replace_parameters(
        net, {p: p / temperature for p in parameters}, probe, compute_logits(net, probe) / temperature
    ):
        return temperature
    logger.warning(
        "The probabilities are not calibrated: that needs a last layer whose parameters are all trained."
    )
    return 1.0


@torch.no_grad()
def fold_grayscale_conversion(net: nn.Module, probe: Tensor, trained_names: set[str]) -> None:
    """Make the first layer convert colour images to grayscale.

    Its output for grayscale images is unchanged.
    """
    trace = introspection.trace_network(net, probe)
    first = introspection.find_first_convolution(trace)
    if first and probe.shape[1] == 3 and f"{trace.layers[0].name}.weight" in trained_names:
        weight = first.weight.sum(1, keepdim=True) * torch.tensor(LUMA).view(3, 1, 1)
        inputs = probe[:, [0, 0, 0]]
        replace_parameters(net, {first.weight: weight}, inputs, compute_logits(net, inputs))


def replace_parameters(net: nn.Module, values: dict, inputs: Tensor, expected: Tensor) -> bool:
    """Assign `values` to their parameters, if the network then gives the `expected` logits."""
    previous_values = {parameter: parameter.data for parameter in values}
    for parameter in values:
        parameter.data = values[parameter]
    if reproduces_logits(net, inputs, expected):
        return True
    for parameter in values:
        parameter.data = previous_values[parameter]
    return False


def select_frame(predictor: Predictor, train: Split, holdout: Split) -> Frame | None:
    """If size, fill or angle is the class, framing would erase it. Held-out images show whether it does."""
    if not (frame := Frame.estimate_from(train.sample_images(500).pixels)):
        return None
    sample = holdout.sample_images(100)
    preprocessing = predictor.metadata.preprocessing
    correct_counts = []  # by class, without and with framing
    for images in (
        sample.read_pixels(preprocessing),
        [frame.frame_image(source, preprocessing) for source in sample.sources],
    ):
        predictions = predictor.compute_probabilities(images).argmax(1)
        correct_counts.append(np.bincount(sample.labels, predictions == sample.labels))
    lead, framed_lead = (counts.sum() - len(sample) / len(predictor.classes) for counts in correct_counts)
    loses_class = (
        correct_counts[0] - correct_counts[1] >= np.maximum(5, 0.8 * np.bincount(sample.labels))
    ).any()
    if framed_lead >= MIN_FRAMED_RETENTION * lead and not loses_class:
        return frame
    logger.info("Framing changes the class of these images, so prediction will leave images as they are.")
    return None
