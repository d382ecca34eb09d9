"""Public files: on disk, or from a server that the test runs on loopback."""

import functools
import hashlib
import io
import os
import subprocess
import sys
import threading
import time
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pooch
import pytest

import fastladder as fl
from fastladder.datasets.catalogue import PublicFile, get_public_files
from fastladder_data import load_catalogue

CONTENT = b"simulated content\n" * 1000
DIGEST = hashlib.sha256(CONTENT).hexdigest()


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        if self.path == "/silent.txt":
            threading.Event().wait(0.3)
        elif self.path == "/busy.txt" and self.server.requested_paths.count(self.path) < 3:
            self.send_error(503)
        elif self.path.startswith("/retry-after/"):
            self.send_response(429)
            self.send_header("Retry-After", self.path.rpartition("/")[2])
            self.end_headers()
        else:
            super().do_GET()

    def copyfile(self, source, target):
        target.write(source.read(100 if self.path.endswith("truncated.txt") else None))


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    monkeypatch.setattr(pooch, "os_cache", lambda _: tmp_path / "cache")
    monkeypatch.setenv("FASTLADDER_DATA", str(tmp_path / "provided"))
    monkeypatch.setattr(time, "sleep", lambda _: None)  # the delay between retries
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("a.txt", "truncated.txt", "busy.txt"):
        (tmp_path / name).write_bytes(CONTENT)
    with HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        server.requested_paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_is_cached(server_url, tmp_path):
    file = PublicFile("demo", f"{server_url}/a.txt", DIGEST)
    assert file.fetch().read_bytes() == CONTENT
    (tmp_path / "a.txt").unlink()
    assert file.fetch() == tmp_path / "cache" / "demo" / "a.txt"


def test_download_retries_after_http_503(server_url):
    assert PublicFile("demo", f"{server_url}/busy.txt", DIGEST).fetch().read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("path", "expected_delays", "message"),
    [
        ("missing.txt", [], "HTTP 404"),
        ("pointer.txt", [], "Git LFS pointer"),
        ("truncated.txt", [1, 2], "closed before the end"),
        ("retry-after/8", [8, 8], "HTTP 429"),
        ("retry-after/soon", [1, 2], "HTTP 429"),
        ("retry-after/3600", [], "retry after 3600 s"),
    ],
)
def test_download_retries_only_transient_failures(
    server_url, tmp_path, monkeypatch, path, expected_delays, message
):
    (tmp_path / "pointer.txt").write_text("version https://git-lfs.github.com/spec/v1\n")
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    with pytest.raises(fl.DataUnavailableError, match=message):
        PublicFile("demo", f"{server_url}/{path}", DIGEST).fetch()
    assert delays == expected_delays


def test_error_names_unusable_cache_directory(server_url, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(fl.DataUnavailableError, match=r"cache directory.*Not a directory"):
        PublicFile("demo", f"{server_url}/a.txt", DIGEST).fetch()


def test_download_times_out(server_url, monkeypatch):
    monkeypatch.setattr("fastladder.datasets.catalogue.TIMEOUT", 0.05)
    monkeypatch.setattr("fastladder.datasets.catalogue.RETRIES", 0)
    with pytest.raises(fl.DataUnavailableError, match="Timeout"):
        PublicFile("demo", f"{server_url}/silent.txt", DIGEST).fetch()


def test_download_skips_mirror_with_wrong_checksum(server_url, tmp_path):
    (tmp_path / "other.txt").write_text("other")
    mirrors = [f"{server_url}/other.txt", f"{server_url}/a.txt"]
    file = PublicFile("demo", f"{server_url}/missing.txt", DIGEST, mirrors=mirrors)
    assert file.fetch().read_bytes() == CONTENT


def test_corrupt_cache_is_replaced_with_group_readable_file(server_url):
    file = PublicFile("demo", f"{server_url}/a.txt", DIGEST)
    file.fetch().write_text("damaged")
    file.find_local_path().parent.chmod(0o750)
    assert file.fetch().read_bytes() == CONTENT
    assert os.name == "nt" or file.fetch().stat().st_mode & 0o777 == 0o640


def test_download_shows_progress_on_terminal(server_url, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    PublicFile("demo", f"{server_url}/a.txt", DIGEST).fetch()
    assert "100%" in sys.stderr.getvalue()


def test_data_list_supports_legacy_code_page():
    command = [sys.executable, "-m", "fastladder", "data", "list"]
    process = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp932"}
    )
    assert (process.returncode, process.stderr) == (0, b"")
    assert b"rtsell" in process.stdout


@pytest.mark.parametrize(
    ("name", "digest", "message"),
    [
        ("a.txt", "0" * 64, "wrong checksum"),
        ("missing.txt", DIGEST, "missing.txt .HTTP 404.*save it as"),
        ("truncated.txt", DIGEST, "truncated.txt"),
    ],
)
def test_failed_download_leaves_no_file(server_url, tmp_path, name, digest, message):
    with pytest.raises(fl.FastladderError, match=message):
        PublicFile("demo", f"{server_url}/{name}", digest).fetch()
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"edited", "wrong checksum"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
    ],
)
def test_error_names_invalid_local_file(server_url, tmp_path, content, message):
    (tmp_path / "provided" / "demo").mkdir(parents=True)
    (tmp_path / "provided" / "demo" / "a.txt").write_bytes(content)
    with pytest.raises(fl.InputError, match=f"a.txt.*{message}"):
        PublicFile("demo", f"{server_url}/a.txt", DIGEST).fetch()


@pytest.mark.parametrize("name", load_catalogue())
def test_every_dataset_has_credit_and_checksums(name):
    assert load_catalogue()[name]["credit"]
    assert all(len(file.sha256) == 64 for file in get_public_files(name).values())


def test_r22_rows_and_columns_are_labelled(r22):
    assert r22.design.shape == (3491, 46)
    assert r22.rows["kind"].value_counts().to_dict() == {
        "cepheid": 3130,
        "supernova": 354,
        "anchor": 4,
        "constraint": 3,
    }
    stars = r22.rows[(r22.rows["kind"] == "cepheid") & (r22.rows["host"] != "smc")]
    columns = [r22.names.index(f"mu_{host}") for host in stars["host"]]
    assert (r22.design[stars.index.to_numpy(), columns] == 1).all()
    mode = fl.Model(r22).fit().mode
    np.testing.assert_allclose(
        mode[["mu_n4258", "mu_lmc", "b_W", "M_B"]], [29.398, 18.477, -3.299, -19.253], atol=0.02
    )
