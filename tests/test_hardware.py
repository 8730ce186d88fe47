import os
import threading
import time
import warnings
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from conftest import have_same_weights, make_npz, run_train

from lenet import LeNet, UserError, threads
from lenet.images.preprocessing import Preprocessing
from lenet.networks.introspection import make_probe_inputs
from lenet.training import devices

INPUTS = make_probe_inputs(Preprocessing())


def pretend_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: SimpleNamespace(is_capturing=bool))


def raise_cuda_error(_):
    raise RuntimeError("CUDA error: no kernel image is available")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda g: g * 1.01, None),
        (raise_cuda_error, "no kernel image"),
        (lambda g: g.flip(0), "wrong gradients"),
        (lambda g: g / 0, "wrong gradients"),
    ],
)
def test_device_selection_compares_gradients_with_cpu(fault, cause, monkeypatch, caplog):
    def simulate_gradients(net, inputs, device, original=devices.compute_gradients):
        actual = original(net, inputs, devices.CPU)
        return actual if device.type == "cpu" else [fault(actual[0]), *actual[1:]]

    pretend_cuda(monkeypatch)
    monkeypatch.setattr(devices, "compute_gradients", simulate_gradients)
    assert devices.select_device("auto", LeNet(), INPUTS).type == ("cpu" if cause else "cuda")
    assert [cause in line for line in caplog.messages] == [True] * bool(cause)
    if cause:
        with pytest.raises(UserError, match=cause):
            devices.select_device("cuda", LeNet(), INPUTS)


def test_unavailable_device_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = run_train("--data", "sample", "--device", "cuda", status=1)
    assert "--device cpu" in result.err


def test_old_driver_is_reported(monkeypatch, caplog):
    def warn_and_fail(**_):
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)

    monkeypatch.setattr(torch.accelerator, "current_accelerator", warn_and_fail)
    assert devices.select_device("auto", LeNet(), INPUTS) == devices.CPU
    assert ["driver on your system is too old" in line for line in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("contents", "setting", "expected"),
    [
        ({}, None, 16),
        ({"cpu.max": "max 100000"}, None, 16),
        ({"cpu.max": "200000 100000"}, None, 2),
        ({"a/cpu.max": "50000 100000", "a/b/cpu.max": "800000 100000"}, None, 1),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, None, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None, 16),
        ({"cpu.max": "200000 100000"}, "5", 5),
    ],
)
def test_thread_count_follows_quota_and_environment(contents, setting, expected, tmp_path, monkeypatch):
    for name, text in (contents | {"own": "0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "CGROUP", tmp_path)
    monkeypatch.setattr(threads, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", setting or "")
    assert threads.get_thread_count() == expected


@pytest.mark.skipif(
    not threads.can_monitor_load() or torch.get_num_threads() < 2, reason="needs Linux and two threads"
)
def test_cpu_load_does_not_change_weights(monkeypatch):
    arguments = ("--data", make_npz(count=1000), "--epochs", 4)
    monkeypatch.setattr(threads, "read_run_queue_seconds", lambda: 0)
    run_train(*arguments, "--out", "idle.pth")
    monkeypatch.setattr(threads, "read_run_queue_seconds", count().__next__)
    run_train(*arguments, "--out", "busy.pth")
    assert have_same_weights("idle.pth", "busy.pth")

    before, deadline = threading.active_count(), time.monotonic() + 30
    with threads.limit_threads():
        while threading.active_count() < before + 2:  # the watcher and a sleeper
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert threading.active_count() == before


def test_training_falls_back_from_faulty_gpu(monkeypatch):
    pretend_cuda(monkeypatch)
    monkeypatch.setattr(devices, "check_gradients", lambda *_: "failed a trial step")
    result = run_train("--data", make_npz(), "--epochs", 1, "--device", "auto")
    assert "Training on the CPU" in result.err


def test_gpu_that_would_fail_every_optimizer_step_is_reported(monkeypatch):
    pretend_cuda(monkeypatch)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: raise_cuda_error(None))
    monkeypatch.setattr(devices, "check_gradients", lambda *_: "failed a trial step")
    assert "CUDA_VISIBLE_DEVICES" in run_train("--data", make_npz(), "--device", "auto", status=1).err


def test_ranks_check_own_gpu_and_fall_back_together(monkeypatch):
    tried = []
    pretend_cuda(monkeypatch)
    monkeypatch.setattr(devices, "check_gradients", lambda device, *_: tried.append(str(device)) or "")
    assert devices.select_device("cuda:1", LeNet(), INPUTS) == torch.device("cuda:1")
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(devices.distributed, "get_world_size", lambda: 4)
    monkeypatch.setattr(devices.distributed, "gather_values", lambda own: [("cuda", "cuda:0 failed"), own])
    assert devices.select_device("auto", LeNet(), INPUTS) == devices.CPU
    assert tried == ["cuda:1", "cuda:3"]


def test_gradient_check_runs_rnn_in_train_mode():
    class Rows(torch.nn.LSTM):
        def forward(self, x):
            assert self.training or not torch.is_grad_enabled()  # as cuDNN insists
            return super().forward(x[:, 0])[0][:, -1]

    assert devices.check_gradients(devices.CPU, Rows(32, 8, 2, dropout=0.9, batch_first=True), INPUTS) == ""
