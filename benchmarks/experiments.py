"""The table of docs/experiments.md: experiments.py FILE.npz"""

import sys
import tempfile
from pathlib import Path

from measure import BENCHMARK_DIRECTORY, TRAIN, print_header, print_row, time_process

NORMS = "self.norm1, self.norm2 = nn.BatchNorm2d(channels[0]), nn.BatchNorm2d(channels[1])"
EDITS = {  # of model.py
    "norm": [
        ("super().__init__()", f"super().__init__(); {NORMS}"),
        *((f"self.conv{n}(x)", f"self.norm{n}(self.conv{n}(x))") for n in (1, 2)),
    ],
    "sigmoid": [("nn, relu", "nn, sigmoid as relu")],
    "dropout": [
        ("super().__init__()", "super().__init__(); self.dropout = nn.Dropout(0.5)"),
        ("x.flatten(1)", "self.dropout(x.flatten(1))"),
    ],
    "average": [("MaxPool2d", "AvgPool2d")],
    "linear": [("nn, relu", "nn, clone as relu")],
    "wide": [("120", "480")],
}
LONG = "--recipe demo --batch-size 128 --epochs 25"
EXPERIMENTS = [
    "--recipe demo",
    *(f"--recipe demo --optimizer {name}" for name in ("sgd", "sgd --lr 0.01", "rmsprop")),
    *(f"--recipe demo --lr {rate}" for rate in ("0.00001", "0.1")),
    *(f"{LONG} {more}".strip() for more in ("", "--patience 3", "--model dropout.py", "--flip --shift 2")),
    *(f"--no-aids {more}".strip() for more in ("", "--model norm.py", "--model sigmoid.py", "--lr 0.1")),
    *("", "--lr 0.1"),
    *(f"--model {name}.py" for name in ("norm", "sigmoid", "average", "linear", "wide")),
]


def main(data: str) -> None:
    print_header("Options", "Train accuracy", "Test accuracy", "Last epoch")
    with tempfile.TemporaryDirectory() as scratch:
        for name, edits in EDITS.items():
            source = (BENCHMARK_DIRECTORY.parent / "model.py").read_text()
            for old, new in edits:
                source = source.replace(old, new)
            Path(scratch, f"{name}.py").write_text(source)
        for options in EXPERIMENTS:
            try:
                run = time_process(
                    TRAIN, "--data", Path(data).resolve(), *options.split(), directory=Path(scratch)
                )
            except SystemExit as failure:
                print_row(f"`{options}`", str(failure).splitlines()[-1])
            else:
                last = run.report["history"][-1]
                print_row(
                    f"`{options}`",
                    f"{last['train_accuracy']:.1%}",
                    f"{run.report['accuracy']:.1%}",
                    last["epoch"],
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
