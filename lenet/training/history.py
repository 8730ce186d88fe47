"""The per-epoch metrics of a run."""

import math
import time
from typing import Any

import torch
from torch import Tensor

from lenet.errors import UserError
from lenet.logs import result_logger
from lenet.text import format_table
from lenet.training import distributed

Row = dict[str, float]


class DivergenceError(UserError):
    """`history` and `settings` are those of the run so far."""

    history: list[Row]
    settings: dict[str, Any]


class TrainingHistory:
    def __init__(self, eval_name: str) -> None:
        self.eval_name = eval_name  # "test" or "val"
        self.rows: list[Row] = []
        self.pending_row: Row | None = None  # the latest epoch's, until it is committed
        self.batches: list[tuple[Tensor, Tensor, Tensor]] = []  # loss, predictions and labels, on the device
        self.last_logits = torch.empty(0)
        self.first_loss: float | None = None
        self.start_time = time.perf_counter()

    @property
    def epoch_count(self) -> int:
        return int(self.rows[-1]["epoch"]) if self.rows else 0

    def log_header(self) -> None:
        self.log_cells("epoch", "loss", "train acc", f"{self.eval_name} acc", "seconds")
        self.start_time = time.perf_counter()

    def log_cells(self, *cells: str) -> None:
        result_logger.info(format_table([cells], left_columns=0, min_width=9)[0])

    def add_batch(self, loss: Any, logits: Tensor, labels: Tensor) -> None:
        """This copies nothing to the host, so it does not wait for a GPU."""
        self.last_logits = logits.detach()
        labels = labels.argmax(1) if labels.ndim == 2 else labels  # MixUp's labels are probabilities
        self.batches.append((torch.as_tensor(loss).detach().reshape(()), self.last_logits.argmax(1), labels))

    def end_epoch(self, epoch: int, lr: float, eval_loss: float, eval_accuracy: float) -> bool:
        """Set `pending_row`. Return whether training has diverged."""
        if not self.batches:
            raise UserError("run.record needs run.update_metrics(loss, logits, labels) after each step.")
        losses, predictions, labels = zip(*self.batches, strict=True)
        self.batches = []
        loss_values = torch.stack(losses).tolist()
        sizes = [len(batch) for batch in labels]
        sums = (
            sum(sizes),
            math.sumprod(loss_values, sizes),
            int((torch.cat(predictions) == torch.cat(labels)).sum()),
        )
        count, loss_sum, correct_count = map(sum, zip(*distributed.gather_values(sums), strict=True))
        self.pending_row = {
            "epoch": epoch + 1,
            "train_loss": loss_sum / count,
            "train_accuracy": correct_count / count,
            "lr": lr,
            f"{self.eval_name}_loss": float(eval_loss),
            f"{self.eval_name}_accuracy": float(eval_accuracy),
        }
        # A loss may be on any scale. So it must have grown tenfold, and the predictions must be useless.
        self.first_loss = loss_values[0] if self.first_loss is None else self.first_loss
        class_count = self.last_logits.shape[1]
        is_chance = correct_count / count < 1 / class_count + 0.1
        chance_loss = math.log(class_count)
        is_extreme = (
            torch.nn.functional.cross_entropy(self.last_logits.float(), labels[-1]) > 10 * chance_loss
        )
        # The first loss can be near zero, as for trained weights or a batch of only the commonest class.
        has_grown = loss_sum / count > 10 * max(abs(self.first_loss), chance_loss)
        has_exploded = has_grown and (is_chance or bool(is_extreme))
        return any(distributed.gather_values(has_exploded or not math.isfinite(loss_sum + float(eval_loss))))

    def commit_row(self) -> None:
        if self.pending_row:
            self.rows.append(self.pending_row | {"seconds": time.perf_counter() - self.start_time})
            self.pending_row = None
            self.start_time = time.perf_counter()

    def log_row(self) -> None:
        row = self.rows[-1]
        loss = format(row["train_loss"], ".4f" if abs(row["train_loss"]) < 1000 else ".2e")
        eval_accuracy = row[f"{self.eval_name}_accuracy"]
        self.log_cells(
            str(row["epoch"]),
            loss,
            f"{row['train_accuracy']:.2%}",
            f"{eval_accuracy:.2%}",
            f"{row['seconds']:.1f}",
        )
