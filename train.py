"""Train a network and save its weights: python train.py

Whatever you write in the functions below is what runs. docs/experiments.md has things to try.
"""

if __name__ == "__main__":
    from lenet.cli.startup import configure_process

    configure_process()  # settings that must be made before torch loads

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from lenet.cli.compare import compare_runs
from lenet.cli.console import handle_errors
from lenet.cli.options import parse_training_options
from lenet.cli.scoring import score_weights
from lenet.cli.training import prepare_command
from lenet.data.dataset import Dataset
from lenet.evaluation.classifier import Classifier
from lenet.training.distributed import get_rank
from lenet.training.recipes import Recipe
from lenet.training.run import Run
from lenet.training.schedule import Schedule
from lenet.training.start import start_run


def make_loaders(run: Run) -> tuple[Any, Any]:
    """Return loaders of (images, labels), with images N×C×H×W in [0, 1]. Any DataLoader may replace either.

    Try: return torch.utils.data.DataLoader(run.train_set, 64, shuffle=True), run.eval_loader
    """
    run.cache_features(augment)  # a frozen backbone runs only once, and the loaders then yield its features
    return run.train_loader, run.eval_loader  # the first shuffles, flips and shifts, as the recipe says


def augment(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Your own augmentation of a training batch. torchvision's v2 transforms fit here.

    Try: from torchvision.transforms import v2; return v2.ColorJitter(0.2, 0.2)(images, labels)
    """
    return images, labels


def make_optimizer(net: nn.Module, recipe: Recipe) -> Optimizer:
    """Any of torch.optim's will do. Try: return torch.optim.SGD(net.parameters(), lr=0.1)"""
    parameters = [p for p in net.parameters() if p.requires_grad or not recipe.finetune]
    groups: list[dict] = [  # weight decay applies to the weights, but not to the biases
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if recipe.finetune:  # the backbone starts frozen, and later trains at its own rate
        backbone = [p for p in net.parameters() if not p.requires_grad]
        groups.append({"params": backbone, "lr": recipe.backbone_lr, "weight_decay": 0.0})
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, recipe.lr, momentum=0.9, fused=True)
    if recipe.optimizer == "rmsprop":
        return torch.optim.RMSprop(groups, recipe.lr)
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(groups, recipe.lr, recipe.betas, fused=True)
    return torch.optim.Adam(groups, recipe.lr, recipe.betas, decoupled_weight_decay=True, fused=True)


def make_scheduler(optimizer: Optimizer, recipe: Recipe, total_steps: int) -> lr_scheduler.LRScheduler:
    """It steps once a batch. Try: return lr_scheduler.StepLR(optimizer, total_steps // 3 + 1)"""
    return lr_scheduler.LambdaLR(optimizer, Schedule(recipe.schedule, recipe.warmup, total_steps))


def train_step(
    net: nn.Module, criterion: nn.Module, optimizer: Optimizer, inputs: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Update the parameters from one batch."""
    optimizer.zero_grad()
    logits = net(inputs)  # N×3×32×32 -> N×classes
    loss = criterion(logits, labels)
    loss.backward()  # compute each parameter's gradient
    optimizer.step()  # update the parameters from their gradients
    return loss, logits


def evaluate(net: nn.Module, criterion: nn.Module, loader: Any, run: Run) -> tuple[float, float]:
    """Return the loss and the accuracy on images that the network is not trained on."""
    net.eval()  # dropout and batch norm switch to their inference behaviour
    loss_sum = correct_count = image_count = 0
    with torch.no_grad():  # there is no backward pass, so build no graph for one
        for images, labels in loader:
            labels = labels.to(run.device)
            logits = net(run.normalize(images.to(run.device)))
            loss_sum += criterion(logits, labels) * len(labels)
            correct_count += (logits.argmax(1) == labels).sum()
            image_count += len(labels)
    return float(loss_sum) / image_count, int(correct_count) / image_count


def fit(net: nn.Module, data: Dataset, recipe: str = "fast", **options: Any) -> Classifier:
    """Train `net` on `data`. The options are the command line's: epochs, batch_size, lr, seed and so on."""
    with start_run(net, data, recipe, **options) as run:  # moves `net` to run.device and adds the aids
        train_loader, eval_loader = make_loaders(run)
        criterion = nn.CrossEntropyLoss(label_smoothing=run.recipe.label_smoothing)
        optimizer = make_optimizer(net, run.recipe)
        scheduler = make_scheduler(optimizer, run.recipe, run.recipe.epochs * len(train_loader))
        first_epoch = run.restore_checkpoint(optimizer, scheduler, criterion, train_loader)

        for epoch in range(first_epoch, run.recipe.epochs):
            net.train()
            for images, labels in train_loader:
                run.update_frozen_layers()  # an aid: the first layer stops training early, which saves time
                images, labels = augment(images.to(run.device), labels.to(run.device))
                # Mixed precision, where it is faster. No cache, because the weights change inside the block.
                use_bfloat16 = run.recipe.bfloat16
                with torch.autocast(run.device.type, torch.bfloat16, use_bfloat16, cache_enabled=False):
                    loss, logits = train_step(net, criterion, optimizer, run.normalize(images), labels)
                scheduler.step()
                run.update_metrics(loss, logits, labels)

            test_loss, accuracy = evaluate(net, criterion, eval_loader, run)
            run.record(epoch, test_loss, accuracy)  # prints a row, and writes a checkpoint
            if run.should_stop_early():
                break

        return run.finish()  # calibrates, and folds the aids into the weights of `net`


@handle_errors()
def main() -> None:
    options = parse_training_options()
    if options.compare:
        return compare_runs(options)
    if options.test_only:
        return score_weights(options)
    with prepare_command(options) as command:
        data = command.load_data()
        net = command.build_network(len(data.classes))  # from model.py, or --model
        trained = fit(net, data, **command.fit_options)
        if get_rank() == 0:  # under torchrun, one process saves
            trained.save(options.out)  # torch.save(net.state_dict(), ...), with the class names
            command.report_results(trained, data)


if __name__ == "__main__":
    main()
