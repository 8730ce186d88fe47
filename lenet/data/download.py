"""Downloading a file with a known checksum, from the fastest of several mirrors."""

import gzip
import hashlib
import math
import os
import re
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import requests
import urllib3

from lenet import files
from lenet.errors import UserError, describe_error
from lenet.logs import logger, show_progress

STALL_TIMEOUT = 10.0  # seconds without a byte
SPEED_WINDOW = 6.0  # seconds over which a mirror's speed is measured
MAX_WAIT = 120.0  # seconds: the longest Retry-After, and the remaining time past which a mirror is slow
RETRY_DELAY = 1.0  # seconds, without a Retry-After
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
HEADERS = {"User-Agent": f"lenet-demo/{files.VERSION}", "Accept-Encoding": "identity"}
WRONG_FILE = "the checksum is wrong, so the server sent another file or part of one"


class PermanentError(Exception):
    """The mirror cannot deliver the file, so it is not retried."""


@dataclass(frozen=True)
class Archive:
    """A gzip file."""

    path: Path
    size: int
    md5: str
    content_md5: str | None = None  # of the decompressed data; if given, a recompressed copy is accepted

    @property
    def max_size(self) -> int:
        return int(self.size * (2 if self.content_md5 else 1.001)) + 100  # gzip in transit adds a little

    @property
    def partial_path(self) -> Path:
        return self.path.with_name(self.path.name + ".part")

    def get_partial_size(self) -> int:
        return self.partial_path.stat().st_size if self.partial_path.exists() else 0

    def verify_file(self, path: Path) -> bool:
        with suppress(OSError, EOFError, zlib.error):
            with path.open("rb") as file:
                if hashlib.file_digest(file, "md5").hexdigest() == self.md5:
                    return True
            if self.content_md5:
                with gzip.open(path) as content:
                    return hashlib.md5(content.read(20 * self.max_size)).hexdigest() == self.content_md5
        return False


@dataclass
class Mirror:
    url: str
    speed: float = math.inf  # bytes a second when last used; an untried mirror might be the fastest
    attempts_left: int = 3  # that may end without progress
    retry_time: float = 0.0  # on the monotonic clock


def download_archive(archive: Archive, urls: Sequence[str]) -> None:
    """Uses no network if the archive is already there."""
    if archive.verify_file(archive.path):
        return
    if archive.path.exists():
        logger.warning(f"{archive.path} is incomplete or another file: its MD5 is not {archive.md5}.")
    files.check_writable(archive.path, "--data-dir")
    mirrors = [Mirror(url) for url in urls]
    while mirrors := [mirror for mirror in mirrors if mirror.attempts_left > 0]:
        mirror = max(mirrors, key=lambda mirror: (mirror.speed, -mirror.retry_time))
        other_speed = max((other.speed for other in mirrors if other is not mirror), default=0)
        if try_mirror(archive, mirror, other_speed):
            return
    raise UserError(
        f"could not download {archive.path.name} from any address above.",
        f"Get it another way (MD5 {archive.md5}) and save it as {archive.path}, or name a --mirror URL.",
        "`--data sample` trains on a small bundled set, and needs no download.",
    )


def try_mirror(archive: Archive, mirror: Mirror, other_speed: float) -> bool:
    """Make one request, and update `mirror`. Return whether the archive is complete."""
    time.sleep(max(0, mirror.retry_time - time.monotonic()))
    offset = archive.get_partial_size()
    start_time = time.monotonic()
    logger.info(f"Downloading {redact_password(mirror.url)}" + (f" from byte {offset:,}" if offset else ""))
    try:
        if offset < archive.size:
            transfer_bytes(archive, mirror, other_speed)
    except (PermanentError, TimeoutError, requests.RequestException, urllib3.exceptions.HTTPError) as error:
        logger.warning(f"  failed: {describe_network_error(error)}")
        if isinstance(error, PermanentError):
            mirror.attempts_left = 0
    byte_count = max(0, archive.get_partial_size() - offset)
    mirror.speed = byte_count / (time.monotonic() - start_time + 1e-6)
    if not byte_count:
        mirror.attempts_left -= 1
        mirror.retry_time = max(mirror.retry_time, time.monotonic() + RETRY_DELAY)
    if archive.verify_file(archive.partial_path):
        files.rename_file(archive.partial_path, archive.path)
        return True
    if archive.get_partial_size() >= archive.size:
        logger.warning("  failed: the checksum is wrong, so some of these bytes came from another file")
        archive.partial_path.unlink()
        mirror.attempts_left = mirror.attempts_left - 1 if offset else 0  # the earlier bytes may be at fault
    return False


def transfer_bytes(archive: Archive, mirror: Mirror, other_speed: float) -> None:
    """Append to the partial file until the response ends, or another mirror may be much faster."""
    offset = archive.get_partial_size()
    with send_request(mirror.url, HEADERS | ({"Range": f"bytes={offset}-"} if offset else {})) as response:
        check_status(response, mirror)
        position = 0
        length = response.headers.get("Content-Length")
        if content_range := re.fullmatch(
            r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", "")
        ):
            position = int(content_range[1])
            length = content_range[2]
        elif response.status_code == 206:
            position = offset
            length = "*"
        is_chunked = length is None and "Content-Encoding" not in response.headers
        if not (is_chunked or length in (str(archive.size), "*")) or position > offset:
            return verify_response(archive, response)
        with archive.partial_path.open("ab", buffering=0) as file:
            window_time = time.monotonic()
            window_position = position
            for chunk in read_chunks(response, position, archive):
                if is_chunked and not position and chunk[0] != 0x1F:  # not gzip: a sign-in page, perhaps
                    raise PermanentError(WRONG_FILE)
                file.write(chunk[max(0, offset - position) :])  # a server may ignore the range
                position += len(chunk)
                if (elapsed := time.monotonic() - window_time) > SPEED_WINDOW:
                    speed = (position - window_position) / elapsed
                    window_time += elapsed
                    window_position = position
                    if archive.size - position > MAX_WAIT * speed and other_speed > 2 * speed:
                        return logger.info(f"  slow ({speed / 1000:,.0f} kB a second), so trying another")
        if (
            is_chunked
            and response.raw.chunked
            and position < archive.size
            and not archive.verify_file(archive.partial_path)
        ):
            os.truncate(archive.partial_path, offset)  # the response was complete, so it is another file
            raise PermanentError(WRONG_FILE)


def check_status(response: requests.Response, mirror: Mirror) -> None:
    if response.ok:
        return
    message = f"HTTP {response.status_code} {response.reason}"
    delay = 0.0
    with suppress(KeyError, urllib3.exceptions.InvalidHeader):
        delay = urllib3.Retry().parse_retry_after(response.headers["Retry-After"])
        message += f", retry after {delay:,.0f} seconds"
    mirror.retry_time = time.monotonic() + delay
    if response.status_code in TRANSIENT_STATUSES and delay <= MAX_WAIT:
        raise requests.RequestException(message)
    raise PermanentError(message)


def verify_response(archive: Archive, response: requests.Response) -> None:
    """A response of an unexpected length may be a sign-in page, or the file recompressed. Check it whole."""
    content = b"".join(read_chunks(response, 0, archive))
    versions = [content]
    with suppress(zlib.error):
        versions.append(zlib.decompressobj(31).decompress(content, archive.max_size))
    temporary_path = files.make_temporary_path(archive.path)
    try:
        for version in versions:
            temporary_path.write_bytes(version)
            if archive.verify_file(temporary_path):
                return files.rename_file(temporary_path, archive.partial_path)
    finally:
        temporary_path.unlink(missing_ok=True)
    raise PermanentError(WRONG_FILE)


def send_request(url: str, headers: dict[str, str]) -> requests.Response:
    """urllib3's connect timeout applies to each of a host's addresses. STALL_TIMEOUT bounds their total."""
    future: Future[requests.Response] = Future()

    def run_request() -> None:
        try:
            timeouts = (STALL_TIMEOUT / 3, STALL_TIMEOUT)  # to connect to one address, and to read
            future.set_result(requests.get(url, headers=headers, stream=True, timeout=timeouts))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_request, daemon=True).start()
    try:
        return future.result(STALL_TIMEOUT)
    except TimeoutError:
        raise TimeoutError("timed out") from None


def read_chunks(response: requests.Response, position: int, archive: Archive) -> Iterator[bytes]:
    """Yield the undecoded bytes as they arrive, up to the archive's maximum size."""
    megabyte_count = math.ceil(archive.max_size / 1e6)
    for megabyte in show_progress(range(1, megabyte_count + 1), "MB", megabyte_count):
        while position < megabyte * 1e6 or megabyte == megabyte_count:
            chunk = response.raw.read1(1 << 16, decode_content=False)
            if not chunk:
                return
            position += len(chunk)
            if position > archive.max_size:
                raise PermanentError(f"the response is longer than the file's {archive.size:,} bytes")
            yield chunk


def redact_password(url: str) -> str:
    host = urlsplit(url).netloc
    return url.replace(host, host.rpartition("@")[2], 1)


def describe_network_error(error: Exception) -> str:
    """Reduce the libraries' nested messages to the cause."""
    causes = {
        "connect timeout": "could not connect",
        "timed out": f"no data for {STALL_TIMEOUT:g} seconds",
        "Connection broken": "the connection broke before the end of the file",
        "IncompleteRead": "the connection broke before the end of the file",
        "SSLError": "the TLS certificate or handshake was refused",
        "Max retries exceeded": "could not connect",
    }
    return next((cause for text, cause in causes.items() if text in str(error)), describe_error(error))
