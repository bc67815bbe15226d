import hashlib
import io
import os
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pachi.datasets import download
from pachi.datasets.download import Archive
from pachi.errors import JobError

IMAGE = os.urandom(50_000)


def _zip(name):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(name, IMAGE)
        archive.writestr("WSI/A01.svs", "not wanted")
    return data.getvalue()


def _tar(name):
    data, link, file = io.BytesIO(), tarfile.TarInfo("link.tif"), tarfile.TarInfo(name)
    link.type, link.linkname, file.size = tarfile.SYMTYPE, "../outside", len(IMAGE)
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        archive.addfile(link)
        archive.addfile(file, io.BytesIO(IMAGE))
    return data.getvalue()


@pytest.fixture
def serve(monkeypatch):
    """A loopback server that drops the connection after every 20,000 bytes."""
    monkeypatch.setattr(download, "RETRY_SECONDS", (0,))
    starts, served = [], {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            starts.append(int(self.headers["Range"].removeprefix("bytes=").rstrip("-")))
            self.send_response(206)
            self.send_header("Content-Length", str(len(served["data"]) - starts[-1]))
            self.end_headers()
            self.wfile.write(served["data"][starts[-1] :][:20_000])

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def archive(data, checksum=None):
        served["data"] = data
        checksum = checksum or hashlib.md5(data).hexdigest()
        return [
            Archive(f"http://127.0.0.1:{server.server_port}/data.bin", f"md5:{checksum}", (".tif",))
        ], starts

    yield archive
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("pack", [_zip, _tar])
def test_a_download_resumes_and_unpacks_only_wanted_files(serve, tmp_path, pack):
    archives, starts = serve(pack("Photos/b001.tif"))
    download.download(archives, tmp_path / "bach")
    assert starts == [0, 20_000, 40_000]
    assert [path.name for path in tmp_path.rglob("*.*")] == ["b001.tif"]
    assert (tmp_path / "bach/Photos/b001.tif").read_bytes() == IMAGE


def test_a_wrong_checksum_leaves_nothing(serve, tmp_path):
    with pytest.raises(JobError, match="has md5"):
        download.download(serve(_zip("a.tif"), "0" * 32)[0], tmp_path / "bach")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] in ([], ["lock"])
    assert not (tmp_path / "bach").exists()


def test_the_users_own_archive_and_copy_are_left_alone(serve, tmp_path):
    (tmp_path / "data.bin").write_text("mine")
    archives, starts = serve(_zip("a.tif"))
    download.download(archives, tmp_path / "bach")
    (tmp_path / "bach/a.tif").write_text("edited")
    download.download(archives, tmp_path / "bach")
    assert starts.count(0) == 1
    assert [(tmp_path / n).read_text() for n in ("data.bin", "bach/a.tif")] == ["mine", "edited"]


@pytest.mark.parametrize("pack", [_zip, _tar])
def test_a_member_that_would_escape_is_refused(serve, tmp_path, pack):
    with pytest.raises(JobError, match="outside its folder"):
        download.download(serve(pack("../escaped.tif"))[0], tmp_path / "bach")
    assert not list(tmp_path.rglob("*.tif"))
