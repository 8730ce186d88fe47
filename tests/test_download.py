"""The whole default path, against a loopback server. Only the checksums and addresses are swapped."""

import gzip
import hashlib
import io
import pickle
import socket
import struct
import tarfile
import threading
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from conftest import make_stripes, run_train
from torchvision import datasets

from lenet.data import builtin, download
from lenet.data.classes import CIFAR10

ARCHIVE = "cifar-10-python.tar.gz"
FAULTS = {
    "busy": "HTTP 503",
    "stalled": "no data for",
    "truncated": "broke",
    "html": "checksum is wrong",
    "endless": "longer than",
}


def md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.fixture
def server(monkeypatch):
    finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            _, behaviour, name = self.path.split("/")
            first = behaviour not in httpd.requests
            httpd.requests.append(behaviour)
            httpd.headers.append(self.headers)
            if behaviour == "busy" or (behaviour == "flaky" and first):
                return self.send_error(503)
            if behaviour == "limited" and first:
                return self.wfile.write(b"HTTP/1.1 429 Too Many Requests\r\nRetry-After: 30\r\n\r\n")
            if behaviour == "stalled-once" and first:
                return finished.wait(1)
            if behaviour.startswith("chunked") and first:
                body = httpd.files[name][: 1000 if "breaking" in behaviour else None]
                self.wfile.write(
                    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(body), body)
                )
                return self.wfile.write(b"" if "breaking" in behaviour else b"0\r\n\r\n")
            if behaviour == "forbidden":
                return self.send_error(403)
            body = b"<html>Please sign in</html>" if behaviour == "html" else httpd.files[name]
            body = gzip.compress(body) if behaviour == "compressing" else body
            ranged = "Range" in self.headers and behaviour not in ("stalled", "truncated")
            ranged = ranged and behaviour not in ("html", "endless", "rangeless")
            body = body[::-1] if behaviour == "corrupt" else body
            start, size = int(self.headers["Range"][6:-1]) if ranged else 0, len(body)
            body = body[start : start + 20_000] if behaviour == "pieces" and ranged else body[start:]
            self.send_response(206 if ranged else 200)
            if ranged:
                self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{size}")
            if behaviour in ("compressing", "mislabelled"):
                self.send_header("Content-Encoding", "gzip")
            if behaviour != "endless":
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            cut = behaviour in ("stalled", "truncated") or (behaviour == "breaking" and first)
            with suppress(OSError):
                for start in range(0, 1000 if cut else len(body), 1000):
                    self.wfile.write(body[start : start + 1000])
                    finished.wait(0.004 * behaviour.startswith("slow"))
                while behaviour == "endless":
                    self.wfile.write(body)
            if behaviour == "stalled":
                finished.wait(30)

        def log_message(self, *_):
            pass

    httpd = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    httpd.headers = []
    httpd.files, httpd.requests, httpd.url = {}, [], f"http://127.0.0.1:{httpd.server_port}"
    threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "STALL_TIMEOUT", 0.3)
    monkeypatch.setattr(download, "RETRY_DELAY", 0)

    def use(*behaviours):
        for name, source in builtin.SOURCES.items():
            mirrors = tuple(f"{httpd.url}/{behaviour}/" for behaviour in behaviours)
            monkeypatch.setitem(builtin.SOURCES, name, replace(source, mirrors=mirrors))

    httpd.use = use
    use("good")
    yield httpd
    finished.set()
    httpd.shutdown()
    httpd.server_close()


@pytest.fixture
def cifar(server, monkeypatch):
    members = {"batches.meta": pickle.dumps({"label_names": list(CIFAR10)})}
    for seed, name in enumerate([*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]):
        pixels, labels = make_stripes(10, 10, seed)
        rows = pixels.transpose(0, 3, 1, 2).reshape(10, -1)
        members[name] = pickle.dumps({"data": rows, "labels": labels.tolist()})
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    server.files[ARCHIVE] = buffer.getvalue()
    monkeypatch.setitem(
        builtin.SOURCES, "cifar10", replace(builtin.SOURCES["cifar10"], sizes=(buffer.tell(),))
    )
    reader = datasets.CIFAR10
    monkeypatch.setattr(reader, "tgz_md5", md5(buffer.getvalue()))
    monkeypatch.setitem(reader.meta, "md5", md5(members["batches.meta"]))
    for part in ("train_list", "test_list"):
        monkeypatch.setattr(reader, part, [[name, md5(members[name])] for name, _ in getattr(reader, part)])
    return server


def test_default_run_falls_back_to_working_mirror(cifar):
    cifar.use(*FAULTS, "good", "never-reached")
    result = run_train("--epochs", 1)
    assert [*dict.fromkeys(cifar.requests)] == [*FAULTS, "good"]
    assert "flip on" in result.err
    assert Path("Lenet.pth").exists()
    assert np.array_equal(
        builtin.load_builtin("cifar10", Path("data")).test.pixels, make_stripes(10, 10, 5)[0]
    )


def test_all_mirrors_failing_reports_each_cause(cifar):
    cifar.use(*FAULTS)
    result = run_train(status=1)
    for behaviour, cause in FAULTS.items():
        assert cause in result.err.split(f"/{behaviour}/{ARCHIVE}")[1].splitlines()[1]
    assert str(Path("data", ARCHIVE)) in result.err
    assert "--data sample" in result.err
    assert {path.suffix for path in Path().rglob("*")} <= {"", ".part"}


@pytest.mark.parametrize("ending", ["", "/", f"/{ARCHIVE}"])
def test_mirror_option_replaces_list_and_hides_password(cifar, ending):
    cifar.use("busy")
    result = run_train("--epochs", 1, "--mirror", f"{cifar.url.replace('//', '//me:secret@')}/good{ending}")
    assert cifar.requests == (["good"])
    assert "secret" not in result.err + Path("Lenet.json").read_text()


def test_local_files_need_no_network_and_are_repaired(cifar):
    root = Path("data")
    root.mkdir()
    (root / ARCHIVE).write_bytes(cifar.files[ARCHIVE])
    expected = builtin.load_builtin("cifar10", root).train.fingerprint
    for victim in (
        "cifar-10-batches-py/batches.meta",
        "cifar-10-batches-py/data_batch_2",
        "cifar10.cache.npz",
    ):
        (root / victim).write_bytes(b"damaged")
        assert builtin.load_builtin("cifar10", root).train.fingerprint == expected
    (root / ARCHIVE).unlink()
    (root / "cifar10.cache.npz").unlink()
    assert builtin.load_builtin("cifar10", root).train.fingerprint == expected
    assert cifar.requests == []


def test_second_load_reads_cache(cifar, monkeypatch):
    expected = builtin.load_builtin("cifar10", Path("data")).train.fingerprint
    monkeypatch.setattr(builtin, "read_arrays", lambda *_: pytest.fail("read the pickles again"))
    assert builtin.load_builtin("cifar10", Path("data")).train.fingerprint == expected


@pytest.mark.parametrize(("name", "flips"), [("mnist", "off"), ("fashion-mnist", "on")])
def test_mnist_datasets_download(server, monkeypatch, name, flips):
    pixels, labels = make_stripes(20, 10, size=28)
    for part in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 20, 28, 28) + pixels[..., 0].tobytes()
        server.files[f"{part}-images-idx3-ubyte.gz"] = gzip.compress(images)
        server.files[f"{part}-labels-idx1-ubyte.gz"] = gzip.compress(
            struct.pack(">2I", 0x801, 20) + bytes(labels.tolist())
        )
    reader = getattr(datasets, builtin.SOURCES[name].dataset_class)
    monkeypatch.setattr(reader, "resources", [(file, md5(body)) for file, body in server.files.items()])
    source = replace(builtin.SOURCES[name], sizes=tuple(map(len, server.files.values())))
    if source.content_md5s:  # the same data, compressed another way
        contents = [gzip.decompress(body) for body in server.files.values()]
        source = replace(source, content_md5s=tuple(map(md5, contents)))
        server.files.update(zip(server.files, (gzip.compress(body, 1) for body in contents), strict=True))
    monkeypatch.setitem(builtin.SOURCES, name, source)
    result = run_train("--data", name, "--epochs", 1, "--recipe", "best")
    assert f"flip {flips}" in result.err
    assert "distort 0.12" in result.err
    assert len(server.requests) == 4


@pytest.mark.parametrize("behaviour", ["flaky", "breaking", "compressing", "mislabelled"])
def test_single_unreliable_mirror_is_sufficient(cifar, behaviour):
    cifar.use(behaviour)
    builtin.load_builtin("cifar10", Path("data"))
    assert Path("data", ARCHIVE).read_bytes() == cifar.files[ARCHIVE]
    assert cifar.headers[-1]["Range"] == ("bytes=1000-" if behaviour == "breaking" else None)
    assert cifar.headers[-1]["User-Agent"].startswith("lenet-demo/")


def test_download_resumes_after_interrupt(cifar, monkeypatch):
    def one_chunk(*arguments, chunks=download.read_chunks):
        yield next(chunks(*arguments))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(download, "read_chunks", one_chunk)
        run_train(status=130)
    [part] = Path("data").glob("*.part")
    held = part.stat().st_size
    builtin.load_builtin("cifar10", Path("data"))
    assert cifar.headers[-1]["Range"] == f"bytes={held}-"
    assert not part.exists()


@pytest.mark.parametrize("other", ["good", "slow too", "html"])
def test_slow_mirror_is_deprioritized_not_dropped(cifar, monkeypatch, other):
    monkeypatch.setattr(download, "SPEED_WINDOW", 0.05)
    monkeypatch.setattr(download, "MAX_WAIT", 0.05)
    cifar.use("slow", other.replace(" ", "-"))
    builtin.load_builtin("cifar10", Path("data"))
    assert Path("data", ARCHIVE).read_bytes() == cifar.files[ARCHIVE]
    assert cifar.requests[1].startswith(other[:4])


@pytest.mark.parametrize("behaviours", [["forbidden", "good"], ["html", "good"], ["pieces"], ["rangeless"]])
def test_partial_download_survives_mirror_errors(cifar, behaviours):
    content, part = cifar.files[ARCHIVE], Path("data", ARCHIVE + ".part")
    part.parent.mkdir()
    part.write_bytes(content[:100_000])
    cifar.use("forbidden", "html", "busy")
    run_train(status=1)
    assert part.read_bytes() == content[:100_000]
    cifar.use(*behaviours)
    builtin.load_builtin("cifar10", Path("data"))
    assert Path("data", ARCHIVE).read_bytes() == content
    assert all(int(headers["Range"][6:-1]) >= 100_000 for headers in cifar.headers)


def test_corrupt_mirror_does_not_block_download(cifar):
    cifar.use("truncated", "corrupt", "good")
    builtin.load_builtin("cifar10", Path("data"))
    assert Path("data", ARCHIVE).read_bytes() == cifar.files[ARCHIVE]


def test_unreachable_mirror_is_not_retried_while_another_works(cifar, monkeypatch):
    """Its connection is still hanging when the download has finished."""
    released, asked = threading.Event(), []

    def connect(self, address, original=socket.socket.connect):
        if address[1] != 9:
            return original(self, address)
        asked.append(released.wait(30))
        raise TimeoutError

    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr(download, "SPEED_WINDOW", 0.05)
    monkeypatch.setattr(download, "MAX_WAIT", 0.05)
    result = run_train("--epochs", 1, "--mirror", "http://127.0.0.1:9/", "--mirror", f"{cifar.url}/slow/")
    assert (asked, cifar.requests) == ([], ["slow"])
    assert result.err.count("127.0.0.1:9/") == 1
    released.set()


@pytest.mark.parametrize("behaviour", ["chunked", "chunked-breaking", "stalled-once"])
def test_chunked_or_stalled_transfer_resumes(cifar, behaviour):
    cifar.use(behaviour)
    builtin.load_builtin("cifar10", Path("data"))
    assert Path("data", ARCHIVE).read_bytes() == cifar.files[ARCHIVE]
    assert cifar.headers[-1]["Range"] == ("bytes=1000-" if behaviour == "chunked-breaking" else None)


def test_retry_after_is_respected(cifar, monkeypatch):
    delays = []
    monkeypatch.setattr(download.time, "sleep", delays.append)
    cifar.use("limited")
    builtin.load_builtin("cifar10", Path("data"))
    assert max(delays) == pytest.approx(30, abs=5)
