"""The bookkeeping around train.py's loop."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lenet.errors import UserError
from lenet.evaluation.classifier import Classifier
from lenet.evaluation.metrics import is_imbalanced
from lenet.evaluation.report import TrainingResult
from lenet.images.preprocessing import normalize_images
from lenet.logs import logger
from lenet.networks import introspection
from lenet.networks.factory import get_origin
from lenet.serialization.metadata import ModelMetadata
from lenet.serialization.weights import build_record
from lenet.training import balance, calibration, checkpoint, distributed, feature_cache, finish, summary
from lenet.training.aids import TrainingAids
from lenet.training.feature_cache import FeatureCache
from lenet.training.history import DivergenceError, Row, TrainingHistory
from lenet.training.label_errors import describe_suspects, find_suspected_labels
from lenet.training.loaders import EvalLoader, ImageStore, TrainLoader, make_augmentation_table
from lenet.training.plan import Plan
from lenet.training.random_state import derive_seed, seed_generators

MAX_PREVIEW_IMAGES = 2500  # scoring all of CIFAR-10's test images after each epoch is a tenth of a run


class Run:
    def __init__(
        self,
        aids: TrainingAids,
        plan: Plan,
        settings: dict[str, Any],
        overrides: dict[str, Any],
        checkpoint_path: Path | None,
        stored: checkpoint.Checkpoint | None,
    ) -> None:
        self.net = aids.net
        self.aids = aids
        self.plan = plan
        self.recipe = plan.recipe
        self.device = plan.device
        self.settings = settings  # what a resumed run must repeat
        self.overrides = overrides
        self.stored = stored
        self.writer = checkpoint.CheckpointWriter(checkpoint_path, stored)
        self.history = TrainingHistory("val" if plan.data.validation else "test")
        self.loop: dict[str, Any] = {}
        self.step = 0
        self.first_patience_epoch = 1
        self.temperature = 1.0
        self.best_state: dict[str, Tensor] | None = None
        self.suspects: list[dict[str, Any]] | None = stored.get("suspects") if stored else None
        self.has_checked_range = False

        data = plan.data
        table = make_augmentation_table(plan.recipe, plan.preprocessing)
        self.train_store = ImageStore(data.train, plan.preprocessing, plan.device, table)
        self.train_set = torch.utils.data.Subset(
            self.train_store, np.flatnonzero(~plan.calibration_mask).tolist()
        )
        self.eval_set = ImageStore(data.validation or data.test, plan.preprocessing, plan.device)
        self.train_loader = TrainLoader(
            self.train_store, plan.recipe, settings["seed"], plan.calibration_mask
        )
        self.eval_loader = EvalLoader(self.eval_set, plan.recipe.batch_size)
        self.calibration_loader = EvalLoader(
            self.eval_set if data.validation else self.train_store, plan.preprocessing.batch_size
        )
        if not data.validation:
            self.calibration_loader.indices = np.flatnonzero(plan.calibration_mask)
        self.mean, self.deviation = torch.from_numpy(plan.preprocessing.get_statistics()).to(plan.device)
        self.features = (
            FeatureCache(self.train_store, self.net, plan.head, self.normalize) if plan.head else None
        )
        self.uses_cache = False
        self.metadata = ModelMetadata(
            classes=data.classes,
            preprocessing=plan.preprocessing,
            grey=data.train.is_grayscale(),
            trained_on=settings["training data"],
            network=get_origin(self.net).name,
            parameters=sum(parameter.numel() for parameter in plan.original.parameters()),
            shared_scaling=getattr(self.net, "shared_scaling", False),
        )
        # With this, a state_dict that the loop saves opens in predict.py.
        aids.cleanup.enter_context(
            self.net.register_state_dict_post_hook(partial(add_record, build_record(self.net, self.metadata)))
        )

    def cache_features(self, augment: Callable) -> None:
        """If only the last layer trains and `augment` is unedited, make the loaders yield cached features."""
        recipe = self.recipe
        if not (self.features and recipe.aids):
            return
        image_count = len(self.train_store) * (1 + recipe.flip) + len(self.eval_set)
        byte_count = 2 * image_count * self.plan.trace.layers[-1].module.in_features  # in float16
        if getattr(getattr(augment, "__code__", None), "co_code", None) != return_unchanged.__code__.co_code:
            logger.info("`augment` is edited, so the frozen layers run for every batch.")
        elif (recipe.shift or recipe.distort) and not recipe.finetune:
            logger.info("With shifts or distortion, the frozen layers run for every batch.")
        elif byte_count > feature_cache.MAX_FEATURE_BYTES:
            logger.info("The features are too large to cache, so the frozen layers run for every batch.")
        else:
            eval_features = FeatureCache(self.eval_set, self.net, self.features.head, self.normalize)
            self.train_loader.load_inputs = partial(self.features.load_inputs, flip=recipe.flip)
            self.eval_loader.load_inputs = eval_features.load_inputs
            calibration_features = eval_features if self.plan.data.validation else self.features
            self.calibration_loader.load_inputs = calibration_features.load_inputs
            self.aids.cleanup.callback(setattr, self.net, "__class__", type(self.net))
            self.net.__class__ = feature_cache.make_cached_class(type(self.net), self.features.head)
            self.uses_cache = True

    def restore_checkpoint(
        self, optimizer: Optimizer, scheduler: LRScheduler, criterion: Any, train_loader: Any
    ) -> int:
        """Register the loop's objects, and restore them from any checkpoint. Return the first epoch index."""
        self.check_loader(train_loader)
        self.register_loop(optimizer, scheduler, criterion, len(train_loader))
        if self.stored:
            self.load_checkpoint(self.stored)
        elif self.features and self.recipe.aids:
            self.aids.fit_standardization(self.features.sample_features())
        if self.features and self.features.tables and self.suspects is None:
            self.suspects = find_suspected_labels(self.features, self.plan.data.classes)
        distributed.broadcast_tensors([*self.net.parameters(), *self.net.buffers()])
        self.begin_epoch(self.history.epoch_count)
        if len(self.eval_loader.indices) < len(self.eval_set):
            logger.info(
                "Until the last epoch, "
                f"`test acc` is an estimate from {len(self.eval_loader.indices):,} images."
            )
        self.history.log_header()
        return self.recipe.epochs if self.should_stop_early() else self.history.epoch_count

    def register_loop(
        self, optimizer: Optimizer, scheduler: LRScheduler, criterion: Any, steps_per_epoch: int
    ) -> None:
        """Adapt the aids and early stopping to the objects that train.py made, and log the settings."""
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.steps_per_epoch = steps_per_epoch
        self.total_steps = self.recipe.epochs * steps_per_epoch
        trained = {p for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
        self.aids.remove_untrained(trained, self.plan.original)
        self.trained_parameters = trained | {
            self.aids.get_layer(p).bias for p in self.aids.placements if p.norm
        }
        for norm in self.aids.list_norms():  # a short run must forget the initial statistics sooner
            norm.momentum = min(1.0, max(0.1, 8 / self.total_steps))
        self.loop = summary.inspect_loop(optimizer, scheduler, criterion, self.recipe.balance)
        self.initial_state = self.loop | summary.describe_initial_state(
            optimizer, scheduler, self.total_steps
        )
        aids = self.aids.describe_aids(self.recipe.freeze_after < 1) + ["cached features"] * self.uses_cache
        summary.log_settings(self.plan, self.settings["recipe"], self.overrides, self.loop, aids, optimizer)

        counts = np.bincount(self.plan.data.train.labels)
        if self.loop["balance"] and is_imbalanced(counts):
            offsets = balance.compute_logit_adjustment(counts, self.loop["label_smoothing"] or 0)
            hook = partial(adjust_logits, self.net, torch.tensor(offsets).float().to(self.device))
            self.aids.cleanup.enter_context(criterion.register_forward_pre_hook(hook))
        optimizer.register_step_post_hook(clear_frozen_gradients)
        distributed.average_gradients(optimizer, self.device)
        if self.recipe.patience and self.loop["schedule"] in ("linear", "cosine"):
            # Validation accuracy is noisy, and says little about the result, while the rate is high.
            self.first_patience_epoch = math.ceil((1 + self.recipe.warmup) / 2 * self.recipe.epochs)
            logger.info(
                f"Early stopping applies from epoch {self.first_patience_epoch}, when the rate has halved."
            )

    def check_loader(self, train_loader: Any) -> None:
        """A loader over other data may include the images that this run holds out."""
        dataset = getattr(train_loader, "dataset", None)
        if train_loader is self.train_loader or dataset is self.train_set:
            return
        if self.plan.validation_mask is not None:
            raise UserError(
                "this DataLoader may include the validation images. Build it on run.train_set, "
                "or give the data its own validation images."
            )
        if self.plan.calibration_mask.any():
            logger.warning(
                "This DataLoader is not built on run.train_set, "
                "so no images are held out and nothing is calibrated."
            )
            self.plan = replace(self.plan, calibration_mask=np.zeros_like(self.plan.calibration_mask))

    def load_checkpoint(self, stored: checkpoint.Checkpoint) -> None:
        signature = checkpoint.compute_signature(self.plan, stored["net"])
        is_same = all(
            introspection.is_close(signature[key], stored[key]) for key in signature if key in stored
        )
        try:
            self.net.load_state_dict(stored["net"])
        except RuntimeError:
            is_same = False
        if not is_same:
            raise checkpoint.build_resume_error(
                self.writer.path, f"{self.metadata.network} has changed since, or is another network"
            )
        checkpoint.check_unchanged(self.writer.path, stored["began"], self.initial_state)
        self.history.rows = stored["history"]
        self.best_state = stored["best"]
        self.temperature = stored["temperature"]
        if stored["scheduler"] is None:
            with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
                for _ in range(self.history.epoch_count * self.steps_per_epoch):
                    self.scheduler.step()
        else:
            self.scheduler.load_state_dict(stored["scheduler"])
        checkpoint.restore_optimizer(stored, self.optimizer, self.net)
        logger.info(f"Resuming after epoch {self.history.epoch_count}.")

    def save_checkpoint(self) -> None:
        state = checkpoint.describe_plan(self.plan, self.stored)
        state |= {"settings": self.settings, "began": self.initial_state, "suspects": self.suspects}
        state |= {"history": self.history.rows, "best": self.best_state, "temperature": self.temperature}
        state["net"] = self.net.state_dict()
        state["optimizer"] = checkpoint.export_optimizer(self.optimizer, self.net)
        state["scheduler"] = self.scheduler.state_dict()
        self.writer.write_checkpoint(state | checkpoint.compute_signature(self.plan, state["net"]))

    def begin_epoch(self, epoch: int) -> None:
        """The seed and the epoch decide every random number, dropout's too, which makes resuming exact."""
        seed_generators(derive_seed(self.settings["seed"], epoch, 1 + distributed.get_rank()), self.device)
        self.train_loader.epoch = epoch
        self.step = epoch * self.steps_per_epoch
        self.epoch_lr = max(float(group["lr"]) for group in self.optimizer.param_groups)
        count = len(self.eval_set)
        if not self.plan.data.validation and epoch + 1 < self.recipe.epochs:
            count = min(MAX_PREVIEW_IMAGES, max(500, len(self.train_store)))
        self.eval_loader.indices = np.sort(np.random.default_rng(0).permutation(len(self.eval_set))[:count])
        if self.recipe.finetune and epoch >= self.recipe.finetune_epoch:
            self.net.requires_grad_(True)
            for loader in (self.train_loader, self.eval_loader, self.calibration_loader):
                loader.load_inputs = loader.dataset.load_images

    def normalize(self, images: Tensor) -> Tensor:
        """Convert images in [0, 1] to the network's input range and memory format."""
        if images.ndim == 2:  # cached features
            return images
        if not self.has_checked_range and self.net.training:
            self.has_checked_range = True
            if ((images < -0.5) | (images > 1.5)).float().mean() > 0.1:
                raise UserError(
                    "the training images are far outside [0, 1]. Replace Normalize with --scaling, "
                    "and use ToTensor."
                )
        if images.shape[1] != self.plan.preprocessing.channels:
            raise UserError(
                f"the loader gives images of {images.shape[1]} channel(s), "
                f"and the network reads {self.plan.preprocessing}."
            )
        return normalize_images(images, self.mean, self.deviation).to(memory_format=self.plan.memory_format)

    def update_frozen_layers(self) -> None:
        """Call before each step.

        The first layer trains on one step in `first_layer_every`, until `freeze_after`.
        """
        if self.recipe.freeze_after < 1:
            is_final = self.step + 0.5 > self.recipe.freeze_after * self.total_steps
            self.aids.freeze_first_layer(is_final or self.step % self.recipe.first_layer_every > 0, is_final)
            if is_final and self.recipe.freeze_module:
                self.net.get_submodule(self.recipe.freeze_module).requires_grad_(False)

    def update_metrics(self, loss: Any, logits: Tensor, labels: Tensor) -> None:
        self.step += 1
        self.history.add_batch(loss, logits, labels)

    def record(self, epoch: int, loss: float, accuracy: float) -> None:
        """End an epoch: print a row and write a checkpoint, every `test_every` epochs."""
        distributed.broadcast_tensors(self.net.buffers())
        loss, accuracy = distributed.gather_values((float(loss), float(accuracy)))[0]
        if self.history.end_epoch(epoch, self.epoch_lr, loss, accuracy):
            self.history.commit_row()
            self.history.log_row()
            train_loss = self.history.rows[-1]["train_loss"]
            error = DivergenceError(
                f"training diverged: loss={train_loss:.3g} at epoch {epoch + 1} with "
                f"lr={self.loop['lr']:.3g}. Lower --lr."
            )
            error.history = self.history.rows
            error.settings = self.settings | self.loop
            raise error
        if (
            epoch + 1 == self.recipe.calibration_epoch < self.recipe.epochs
            and self.plan.calibration_mask.any()
        ):
            self.fit_temperature()  # now, because its images join the training set next
        if (self.recipe.epochs - 1 - epoch) % self.recipe.test_every == 0:
            self.history.commit_row()
            if self.recipe.patience and self.get_best_row() is self.history.rows[-1]:
                self.best_state = copy.deepcopy(self.net.state_dict())
            if self.writer.is_due():
                self.save_checkpoint()
            self.history.log_row()
        self.begin_epoch(epoch + 1)

    def get_best_row(self) -> Row:
        """By validation accuracy and then loss, from `first_patience_epoch` on if that has been reached."""
        rows = [row for row in self.history.rows if row["epoch"] >= self.first_patience_epoch]
        return max(rows or self.history.rows, key=lambda row: (row["val_accuracy"], -row["val_loss"]))

    def should_stop_early(self) -> bool:
        if not self.recipe.patience or self.history.epoch_count < self.first_patience_epoch:
            return False
        return self.history.epoch_count - self.get_best_row()["epoch"] >= self.recipe.patience

    @torch.no_grad()
    def fit_temperature(self) -> None:
        self.net.eval()
        batches = [
            (self.net(self.normalize(images)).float().cpu(), labels.cpu())
            for images, labels in self.calibration_loader
        ]
        logits, labels = (torch.cat(parts).numpy() for parts in zip(*batches, strict=True))
        weights = 1 / np.bincount(labels)[labels] if self.loop["balance"] else np.ones(len(labels))
        self.temperature = calibration.fit_temperature(logits, labels, weights / weights.mean())

    def finish(self) -> Classifier:
        """Calibrate, and fold the aids into the network's own weights."""
        plan = self.plan
        if self.history.pending_row:
            self.history.commit_row()
            self.history.log_row()
        best_epoch = None
        if self.best_state:
            self.net.load_state_dict(self.best_state)
            best_epoch = int(self.get_best_row()["epoch"])
            logger.info(f"Keeping epoch {best_epoch}, the best on the validation images.")
        is_held_out = (
            plan.calibration_mask.any() and self.step <= self.recipe.calibration_epoch * self.steps_per_epoch
        )
        if is_held_out or (self.recipe.calibrate and plan.data.validation):
            self.fit_temperature()
        metadata = finish.add_detector(self.metadata, plan, self.features)
        classifier, temperature = finish.build_classifier(
            self.aids, plan, metadata, self.temperature, self.trained_parameters
        )
        settings = {"data": plan.data.name, **self.settings, **self.loop}
        settings |= {"temperature": temperature, "best_epoch": best_epoch}
        result = TrainingResult(
            self.history.rows, settings, *describe_suspects(self.suspects, plan.data.train)
        )
        return replace(classifier, result=result)


def return_unchanged(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Has the bytecode of train.py's unedited `augment`."""
    return images, labels


def add_record(record: dict[str, Any], _module: nn.Module, state: Any, *_: object) -> None:
    if hasattr(state, "_metadata"):
        state._metadata["lenet"] = record


def adjust_logits(net: nn.Module, offsets: Tensor, _criterion: nn.Module, arguments: tuple) -> tuple:
    return (arguments[0] + offsets, *arguments[1:]) if net.training else arguments


def clear_frozen_gradients(optimizer: Optimizer, *_: object) -> None:
    """After zero_grad(set_to_none=False), momentum and weight decay would keep moving a frozen parameter."""
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        if not parameter.requires_grad:
            parameter.grad = None
