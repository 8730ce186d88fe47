"""Two real ranks on loopback, each in its own directory, as if on two machines."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import DROPOUT, ROOT, have_same_weights, make_npz, run_train, write_edited_network

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


@contextmanager
def start_ranks(*arguments, script=ROOT / "train.py"):
    """Start train.py twice with the variables that torchrun sets, which saves torchrun's own start-up."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    os.makedirs("elsewhere", exist_ok=True)
    processes = [
        subprocess.Popen(
            [sys.executable, script, "--device", "cpu", *arguments],
            env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": "0", "OMP_NUM_THREADS": "1"},
            cwd=directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, directory in enumerate((".", "elsewhere"))
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def run_ranks(*arguments):
    with start_ranks(*arguments) as processes:
        leader, other = (process.communicate(timeout=120) for process in processes)
        assert [process.returncode for process in processes] == [0, 0], (leader, other)
    assert all(line.startswith("[Gloo]") for line in other[0].splitlines())  # torch 2.10 prints a greeting
    assert "Recipe" not in other[1]
    assert "unused" not in leader[1] + other[1]
    assert os.listdir("elsewhere") == []
    return leader


def test_two_ranks_resume_exactly():
    arguments = [
        "--data",
        make_npz(count=201),
        "--epochs",
        "10",
        "--model",
        Path(write_edited_network(*DROPOUT)).absolute(),
    ]
    run_ranks(*arguments, "--out", "whole.pth")
    assert json.loads(Path("whole.json").read_text())["accuracy"] == 1
    with start_ranks(*arguments) as (leader, _):
        for _ in range(3):
            assert leader.stdout.readline()
    assert "Resuming after epoch" in run_ranks(*arguments, "--resume")[1]
    assert have_same_weights("Lenet.pth", "whole.pth")


def test_two_ranks_match_single_process():
    arguments = ["--data", make_npz(), "--recipe", "demo", "--batch-size", "16", "--epochs", "2"]
    run_ranks(*arguments, "--out", "two.pth")
    run_train(*arguments, "--out", "one.pth")
    one, two = (json.loads(Path(name).read_text())["history"][-1] for name in ("one.json", "two.json"))
    assert two["train_loss"] == pytest.approx(one["train_loss"], rel=1e-3)
    assert two["test_loss"] == pytest.approx(one["test_loss"], rel=1e-3)


def test_gloo_threads_stop_before_exit():
    script = Path("threads.py").absolute()
    script.write_text(
        f"import pathlib, sys; sys.path.insert(0, {str(ROOT)!r}); import train; train.main()\n"
        "print([name.read_text() for name in pathlib.Path('/proc/self/task').glob('*/comm')])"
    )
    with start_ranks("--data", make_npz(), "--epochs", "1", script=script) as processes:
        outputs = [process.communicate(timeout=120)[0].splitlines()[-1] for process in processes]
    assert all(output.startswith("[") and "gloo" not in output for output in outputs), outputs


def test_ranks_have_separate_seeds_and_unwrapped_network():
    script = Path("draws.py").absolute()
    script.write_text(
        f"import sys, torch; sys.path.insert(0, {str(ROOT)!r}); import train\n"
        "train.make_optimizer = lambda net, _: torch.optim.Adam(net.fc3.parameters())\n"
        "train.augment = lambda *batch: print('drew', torch.rand(1).item()) or batch\n"
        "train.main()"
    )
    with start_ranks("--data", make_npz(), "--epochs", "3", "--patience", "1", script=script) as processes:
        outputs = [process.communicate(timeout=120)[0].split("drew ")[1].split()[0] for process in processes]
        assert [process.returncode for process in processes] == [0, 0]
    assert outputs[0] != outputs[1]
