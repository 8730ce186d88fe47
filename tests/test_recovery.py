import errno
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import DEFAULT, Mock

import pytest
import torch
from conftest import ROOT, have_same_weights, interrupt_training, make_npz, posix_only, read_report, run_train

from lenet import UserError, files
from lenet.serialization import weights
from lenet.training.checkpoint import CheckpointWriter
from lenet.training.history import TrainingHistory
from lenet.training.recipes import RECIPES

QUICK_RUN = ("--data", "data.npz", "--epochs", "3")


@pytest.fixture(autouse=True)
def data(scratch_directory):
    make_npz()


@posix_only
@pytest.mark.parametrize(("name", "rows"), [("SIGINT", 2), ("SIGKILL", 7)])
def test_killed_process_resumes_exactly(name, rows):
    arguments = ["--data", make_npz(count=600), "--epochs", "20"]
    command = [sys.executable, ROOT / "train.py", "--device", "cpu", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        for _ in range(1 + rows):
            assert process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        assert "another run is writing Lenet.pth" in run_train(*arguments, "--resume", status=1).err
        process.send_signal(getattr(signal, name))
        process.send_signal(signal.SIGCONT)
        assert "Traceback" not in process.stderr.read()
    assert not Path("Lenet.pth").exists()
    assert "Resuming after epoch" in run_train(*arguments, "--resume").err
    assert not Path("Lenet.checkpoint").exists()
    run_train(*arguments, "--out", "whole.pth")
    assert have_same_weights("Lenet.pth", "whole.pth")


@pytest.mark.parametrize("recipe", ["best", "tutorial"])
@pytest.mark.parametrize(
    ("owner", "moment"),
    [
        (os, "fsync"),
        (CheckpointWriter, "write_checkpoint"),
        (weights, "save_weights"),
    ],
)
def test_interrupt_at_any_stage_keeps_result_and_backup(recipe, owner, moment):
    Path("Lenet.pth").write_bytes(b"earlier weights")
    interrupt_training(owner, moment, *QUICK_RUN, "--recipe", recipe)
    run_train(*QUICK_RUN, "--recipe", recipe, "--resume")
    run_train(*QUICK_RUN, "--recipe", recipe, "--out", "whole.pth")
    assert have_same_weights("Lenet.pth", "whole.pth")
    assert Path("Lenet.pth.bak").read_bytes() == b"earlier weights"


def test_checkpoint_is_protected_from_other_runs():
    interrupt_training(CheckpointWriter, "write_checkpoint", *QUICK_RUN)
    saved = Path("Lenet.checkpoint").read_bytes()
    attempts = {
        "Add --resume": [],
        "seed was 0, now 4": ["--resume", "--seed", 4],
        "epochs was 3, now 5": ["--resume", "--epochs", 5],
        "training data was 64 pictures": ["--resume", "--data", make_npz("other.npz", count=65)],
    }
    for cause, arguments in attempts.items():
        result = run_train(*QUICK_RUN, *arguments, status=1)
        assert cause in result.err
    assert Path("Lenet.checkpoint").read_bytes() == saved


@pytest.mark.parametrize("failing_write", range(1, 6))  # three checkpoints, the backup, the weights
def test_full_disk_replaces_nothing(failing_write, monkeypatch):
    Path("Lenet.pth").write_bytes(b"earlier weights")
    writes = iter(range(1, 99))

    def fsync(_):
        if next(writes) == failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    result = run_train(*QUICK_RUN, status=1)
    assert "No space left" in result.err
    assert Path("Lenet.pth").read_bytes() == b"earlier weights"
    assert not list(Path().glob(".*"))
    run_train(*QUICK_RUN, "--resume")


@pytest.mark.parametrize("recipe", ["fast", "demo", "tutorial"])
def test_divergence_keeps_weights_and_allows_new_run(recipe):
    Path("Lenet.pth").write_bytes(b"earlier weights")
    result = run_train(*QUICK_RUN, "--recipe", recipe, "--lr", 1e6, status=1)
    assert "diverged" in result.err
    assert Path("Lenet.pth").read_bytes() == b"earlier weights"
    assert sorted(os.listdir()) == ["Lenet.diverged.json", "Lenet.diverged.png", "Lenet.pth", "data.npz"]
    assert len(read_report("Lenet.diverged.json")["history"]) == len(result.out.splitlines()) - 1 > 0
    assert "diverged" in run_train("--compare", "Lenet.diverged.json").out


@pytest.mark.parametrize(("later_loss", "expected"), [(0.1, False), (100.0, True)])
def test_divergence_is_not_relative_to_a_tiny_first_loss(later_loss, expected):
    """With balancing, a first batch of only the commonest class has a loss near zero."""
    history = TrainingHistory("test")
    for loss in (0.001, later_loss):
        history.add_batch(loss, torch.tensor([[0.0, 1.0]] * 4), torch.tensor([0, 0, 0, 0]))
    assert history.end_epoch(0, 0.01, 0.7, 0.5) == expected


@pytest.mark.parametrize("out", ["data.npz/w.pth", "directory", "labels.pth"])
def test_invalid_output_path_is_refused_before_training(out):
    os.mkdir("directory")
    Path("labels.json").write_text('{"mine": 1}')
    result = run_train(*QUICK_RUN, "--out", out, status=1)
    assert result.out == ("")
    assert "--out" in result.err
    assert Path("labels.json").read_text() == '{"mine": 1}'


def test_full_disk_keeps_older_backup(monkeypatch):
    for failing_write in (0, 1):
        Path("w").write_bytes(b"current")
        Path("w.bak").write_bytes(b"older")
        monkeypatch.setattr(
            os, "fsync", Mock(side_effect=[None] * failing_write + [OSError(errno.ENOSPC, "")])
        )
        with pytest.raises(UserError):
            files.write_file(Path("w"), b"new", backup=True)
        assert (Path("w").read_bytes(), Path("w.bak").read_bytes()) == (b"current", b"older")


@posix_only
def test_replaced_file_keeps_permissions():
    Path("Lenet.pth").write_bytes(b"private")
    Path("Lenet.pth").chmod(0o600)
    run_train(*QUICK_RUN)
    assert {Path(name).stat().st_mode & 0o777 for name in ("Lenet.pth", "Lenet.pth.bak")} == {0o600}


@posix_only
def test_sigterm_leaves_no_partial_file():
    code = (
        "from lenet.cli.startup import configure_process; from lenet import files; import os, "
        "pathlib; configure_process()\n"
    )
    code += "with files.open_atomic(pathlib.Path('w')): os.kill(os.getpid(), 15); input()"
    process = subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert (process.returncode, os.listdir()) == (143, ["data.npz"])


def test_rename_retries_after_permission_error(monkeypatch):
    monkeypatch.setattr(os, "replace", Mock(wraps=os.replace, side_effect=[PermissionError, DEFAULT]))
    files.write_file(Path("w"), b"new")
    assert Path("w").read_bytes() == b"new"


def test_unwritable_directory_is_tried_once(monkeypatch):
    """On Windows, tempfile would try new names for hours."""
    monkeypatch.setattr(os, "open", refusal := Mock(side_effect=PermissionError(errno.EACCES, "Denied")))
    with pytest.raises(UserError, match="Denied"):
        files.check_writable(Path("w"), "--out")
    assert refusal.call_count == 1


def test_resume_uses_stored_recipe(monkeypatch):
    run_train(*QUICK_RUN, "--out", "whole.pth")
    interrupt_training(CheckpointWriter, "write_checkpoint", *QUICK_RUN)
    monkeypatch.setitem(RECIPES, "fast", replace(RECIPES["fast"], lr=0.5, whiten=False, shift=4))
    run_train(*QUICK_RUN, "--resume")
    assert have_same_weights("Lenet.pth", "whole.pth")


def test_run_with_init_resumes_exactly():
    run_train(*QUICK_RUN, "--model", "deep", "--channels", 4, 4, 4, 6, 8, "--out", "old.pth")
    run_train(*QUICK_RUN, "--init", "old.pth", "--out", "whole.pth")
    interrupt_training(CheckpointWriter, "write_checkpoint", *QUICK_RUN, "--init", "old.pth")
    run_train(*QUICK_RUN, "--init", "old.pth", "--resume")
    assert have_same_weights("Lenet.pth", "whole.pth")
