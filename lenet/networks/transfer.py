"""Transfer learning: a backbone pretrained on millions of photos, under a new last layer.

The backbone is frozen, so a few dozen photos a class are enough. Use it with --model transfer.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, normalize

from lenet.networks.hub import create_backbone, get_data_config


class Transfer(nn.Module):
    """`body` is a timm name, or several with + between them. The first one sets the preprocessing."""

    FAST = "mobilenetv4_conv_small.e2400_r224_in1k"
    BEST = f"convnext_tiny.fb_in22k+{FAST}"  # the large one knows more objects, and the small one keeps pose

    def __init__(
        self, num_classes: int = 10, body: str = FAST, pretrained: bool = True, size: int | None = None
    ) -> None:
        super().__init__()
        self.name = f"transfer:{body}"
        self.bodies = nn.ModuleList()
        for name in body.split("+"):
            self.bodies.append(create_backbone(name, size, pretrained))
            size = size or get_data_config(self.bodies[0])["input_size"][-1]
        self.bodies.requires_grad_(False).eval()
        configs = [get_data_config(backbone) for backbone in self.bodies]
        self.reads: dict[str, Any] = {
            "size": size,
            "scaling": (configs[0]["mean"], configs[0]["std"]),
            "interpolation": configs[0]["interpolation"],
            "crop": min(1, configs[0]["crop_pct"]),
        }
        self.scalings = [(config["mean"], config["std"]) for config in configs]
        self.shared_scaling = False  # True gives every backbone the first one's mean and deviation
        features = self.extract_features(torch.zeros(1, 3, self.reads["size"], self.reads["size"]))
        self.fc = nn.Linear(features.shape[1], num_classes)

    def extract_features(self, x: Tensor) -> Tensor:
        parts = []
        for backbone, scaling in zip(self.bodies, self.scalings, strict=True):
            inputs = x
            if scaling != self.scalings[0] and not self.shared_scaling:
                (old_mean, old_std), (mean, std) = x.new_tensor([self.scalings[0], scaling])[..., None, None]
                inputs = (x * old_std + old_mean - mean) / std
            parts += run_backbone(backbone, inputs)
        # Unit length gives each part an equal weight.
        return torch.cat([normalize(part.flatten(1).float()) for part in parts], dim=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.extract_features(x))  # N×3×224×224 -> N×6,656 -> N×classes


def run_backbone(backbone: Any, x: Tensor) -> list[Tensor]:
    """Return the pooled embedding, and the last two stages on coarse grids, which keep position."""
    if not hasattr(backbone, "forward_intermediates"):
        return [backbone(x)]
    last, (earlier, later) = backbone.forward_intermediates(x, indices=2)
    embedding = backbone.forward_head(last, pre_logits=True)  # N×1280
    return [embedding, adaptive_avg_pool2d(earlier, 4), adaptive_avg_pool2d(later, 2)]  # N×96×4×4, N×960×2×2
