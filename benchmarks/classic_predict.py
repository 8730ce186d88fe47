"""The classic prediction script: classic_predict.py WEIGHTS IMAGE_OR_DIRECTORY"""

import sys
from pathlib import Path

import torch
from classic_model import LeNet
from PIL import Image
from torchvision import transforms


def main(weights: str, source: str) -> None:
    transform = transforms.Compose(
        [transforms.Resize((32, 32)), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)]
    )
    net = LeNet()
    net.load_state_dict(torch.load(weights, weights_only=True))
    for path in sorted(Path(source).rglob("*.jpg")) if Path(source).is_dir() else [Path(source)]:
        with torch.no_grad():
            print(net(transform(Image.open(path)).unsqueeze(0)).softmax(1)[0].tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
