"""Downloads from loopback servers. The watchdog reads a simulated clock, which the server advances."""

import os
import random
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from dcclnet_core.config.pretrained import MOBILENET_WEIGHTS, PRETRAINED_WEIGHTS
from dcclnet_core.downloads import certificates, watchdog
from dcclnet_core.errors import EngineError, InputError
from dcclnet_core.networks import hub_download
from dcclnet_core.networks.pretrained import fetch_imagenet_weights, fetch_weights_with_watchdog
from dcclnet_core.schemas.events import ignore_event
from dcclnet_core.service import pip_installer
from dcclnet_core.service.weights_download import fetch_weights

from harness.download_server import DownloadServer, create_certificate_authority

CONTENT = random.Random(0).randbytes(1_000_000)
BYTES_PER_SECOND = 50_000


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    """Provide the watchdog's simulated clock, and isolate the test from the host's network settings and cache."""
    for name in list(os.environ):
        if name.upper().startswith(("PIP_", "SSL_")) or name.upper().endswith(("_PROXY", "_CA_BUNDLE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 60)
    monkeypatch.setattr(hub_download, "_RETRY_DELAY_SECONDS", 0)
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


def use_endpoint(monkeypatch, url):
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def server(monkeypatch):
    with DownloadServer(CONTENT) as server:
        server.chunk_size = BYTES_PER_SECOND
        use_endpoint(monkeypatch, server.url)
        yield server


def drop_connections_at(server, drop_offset):
    def drop_connection(path, offset):
        if offset == drop_offset:
            raise ConnectionError

    server.before_chunk = drop_connection


@pytest.mark.parametrize("weights", PRETRAINED_WEIGHTS, ids=lambda weights: weights.display_name)
def test_download_finishes_on_a_slow_link(server, clock, weights):
    progress_condition = threading.Condition()
    byte_counts = [0]

    def on_progress(byte_count, size):
        with progress_condition:
            byte_counts.append(byte_count)
            progress_condition.notify()

    def send_slowly(path, offset):
        with progress_condition:
            if not progress_condition.wait_for(lambda: byte_counts[-1] == offset, timeout=30):
                raise ConnectionError
        clock.seconds += 1

    server.before_chunk = send_slowly
    path = fetch_weights_with_watchdog(weights, print, on_progress=on_progress)
    assert path.read_bytes() == CONTENT
    assert server.requested_offsets == [0]
    assert clock.seconds > watchdog.STALL_TIMEOUT_SECONDS
    assert huggingface_hub.hf_hub_download(f"timm/{weights.model_name}", path.name, local_files_only=True) == str(path)


def test_stalled_download_fails(server, clock):
    def stall_response(path, offset):
        clock.seconds += watchdog.STALL_TIMEOUT_SECONDS + 1
        server.closed.wait()
        raise ConnectionError

    server.before_chunk = stall_response
    with pytest.raises(EngineError, match="firewall or proxy"):
        fetch_weights_with_watchdog(MOBILENET_WEIGHTS, print)


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_resumes_or_restarts(server, supports_ranges):
    server.supports_ranges = supports_ranges
    drop_connections_at(server, 400_000)
    with pytest.raises(InputError, match="could not be downloaded"):
        fetch_imagenet_weights(MOBILENET_WEIGHTS, print)
    drop_connections_at(server, None)
    assert fetch_imagenet_weights(MOBILENET_WEIGHTS, print).read_bytes() == CONTENT
    assert server.requested_offsets[-1] == (400_000 if supports_ranges else 0)


def test_download_resumes_after_every_dropped_connection(server):
    def drop_after_first_chunk(path, offset):
        if offset > server.requested_offsets[-1]:
            raise ConnectionError

    server.before_chunk = drop_after_first_chunk
    assert fetch_imagenet_weights(MOBILENET_WEIGHTS, print).read_bytes() == CONTENT
    assert len(server.requested_offsets) == len(CONTENT) // server.chunk_size


def test_fetch_weights_resumes_across_jobs_and_rejects_unloadable_files(server, tmp_path):
    drop_connections_at(server, 400_000)
    with pytest.raises(EngineError, match="could not be downloaded"):
        fetch_weights(ignore_event, output_directory=str(tmp_path / "weights"), source_directory=None)
    drop_connections_at(server, None)
    with pytest.raises(InputError, match="does not contain the MobileNetV4 or Swin-T weights"):
        fetch_weights(ignore_event, output_directory=str(tmp_path / "weights"), source_directory=None)
    assert server.requested_offsets[-2:] == [400_000, 0] and not list((tmp_path / "weights").iterdir())


@pytest.mark.parametrize(("prefix", "target"), [("", "/storage"), ("/mirror", "/repository/resolve/main/file")])
def test_token_is_not_sent_to_redirect_target(server, monkeypatch, prefix, target):
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    use_endpoint(monkeypatch, server.url + prefix)
    with DownloadServer(CONTENT) as storage_server:
        server.storage_url = storage_server.url + target
        assert fetch_imagenet_weights(MOBILENET_WEIGHTS, ignore_event).read_bytes() == CONTENT
    assert set(server.authorization_headers) == {"Bearer hf_test"} and set(storage_server.authorization_headers) == {
        None
    }


def test_corrupt_download_is_deleted(server):
    server.content = CONTENT[:-1] + bytes([CONTENT[-1] ^ 1])
    with pytest.raises(InputError, match="SHA-256"):
        fetch_imagenet_weights(MOBILENET_WEIGHTS, print)
    server.content = CONTENT
    assert fetch_imagenet_weights(MOBILENET_WEIGHTS, print).read_bytes() == CONTENT


def test_corrupt_blob_in_the_cache_is_downloaded_again(server):
    path = fetch_imagenet_weights(MOBILENET_WEIGHTS, print)
    blob_path = path.rename(path.parents[2] / "blobs" / server.sha256)
    path.symlink_to(blob_path)
    assert fetch_imagenet_weights(MOBILENET_WEIGHTS, print) == path and server.requested_offsets == [0]
    blob_path.write_bytes(CONTENT[::-1])
    assert fetch_imagenet_weights(MOBILENET_WEIGHTS, print).read_bytes() == CONTENT


def test_concurrent_downloads_transfer_the_file_once(server):
    with ThreadPoolExecutor() as pool:
        paths = list(pool.map(lambda _: fetch_imagenet_weights(MOBILENET_WEIGHTS, print), range(3)))
    assert {path.read_bytes() for path in paths} == {CONTENT} and server.requested_offsets == [0]


def test_offline_mode_and_proxy_variables_apply(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        fetch_imagenet_weights(MOBILENET_WEIGHTS, print)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HTTP_PROXY", server.url.replace("http", "socks"))
    with pytest.raises(InputError, match="unsupported value"):
        fetch_imagenet_weights(MOBILENET_WEIGHTS, print)
    with DownloadServer() as endpoint:
        use_endpoint(monkeypatch, endpoint.url)
        monkeypatch.setenv("HTTP_PROXY", server.url)
        server.pages[f"{endpoint.url}/storage"] = CONTENT
        assert fetch_imagenet_weights(MOBILENET_WEIGHTS, print).read_bytes() == CONTENT
        assert not endpoint.requested_offsets


def add_package(server, name, directory):
    file_name = f"{name}-1-py3-none-any.whl"
    with zipfile.ZipFile(directory / file_name, "w") as wheel:
        wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    server.pages[f"/{file_name}"] = (directory / file_name).read_bytes()
    server.pages[f"/{name}/"] = f'<!DOCTYPE html><a href="/{file_name}">{file_name}</a>'.encode()


def test_stall_timeout_applies_to_index_probe_but_not_to_index_pages(server, clock, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", server.url)
    for name in ("packaging", "example"):
        add_package(server, name, tmp_path)

    def delay_page(path, offset):
        if path == "/example/":
            clock.seconds += 10 * watchdog.STALL_TIMEOUT_SECONDS
            time.sleep(0.5)  # so that the watchdog reads the clock

    server.before_chunk = delay_page
    with pip_installer._open_pip(ignore_event, None) as run_pip:
        run_pip(["download", "example", "--dest", str(tmp_path / "wheels")])
    assert (tmp_path / "wheels" / "example-1-py3-none-any.whl").is_file()

    def stall_response(path, offset):
        clock.seconds += watchdog.STALL_TIMEOUT_SECONDS + 1
        server.closed.wait()

    server.before_chunk = stall_response
    with pytest.raises(EngineError, match="firewall or proxy"):
        pip_installer._probe_index({})


@pytest.fixture
def tls_server(tmp_path, monkeypatch):
    """Provide a server whose CA is not in the bundle that SSL_CERT_FILE names, as in Slicer behind TLS inspection."""
    for name in ("Slicer", "proxy"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("SSL_CERT_FILE", str(create_certificate_authority(tmp_path / "Slicer")[0]))
    certificate_path, context = create_certificate_authority(tmp_path / "proxy")
    with DownloadServer(CONTENT, context) as server:
        server.certificate_path = str(certificate_path)
        use_endpoint(monkeypatch, server.url)
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        add_package(server, "packaging", tmp_path)
        yield server


@pytest.mark.parametrize("source", ["system", "SSL_CERT_FILE", certificates.USER_BUNDLE_VARIABLE, "REQUESTS_CA_BUNDLE"])
def test_weights_download_verifies_against_the_system_and_user_bundles(tls_server, monkeypatch, source):
    with pytest.raises(InputError, match="TLS certificate could not be verified"):
        fetch_imagenet_weights(MOBILENET_WEIGHTS, print)
    if source == "system":
        monkeypatch.setattr(certificates, "_LINUX_BUNDLE_PATHS", ["/missing", tls_server.certificate_path])
    else:
        monkeypatch.setenv(source, tls_server.certificate_path)
    assert fetch_imagenet_weights(MOBILENET_WEIGHTS, print).read_bytes() == CONTENT


def test_check_connection_verifies_against_system_bundle(tls_server, tmp_path, monkeypatch):
    url = f"{tls_server.url}/packaging/"
    arguments = {"resource_name": "PyTorch", "url": url, "certificate_directory": str(tmp_path)}
    with pytest.raises(EngineError, match="TLS certificate could not be verified"):
        pip_installer.check_connection(ignore_event, **arguments)
    monkeypatch.setattr(certificates, "_LINUX_BUNDLE_PATHS", [tls_server.certificate_path])
    pip_installer.check_connection(ignore_event, **arguments)
    assert len(tls_server.requested_offsets) == 3  # pip's page and wheel, and the probe


def test_certificate_variables_do_not_override_pip_configuration(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text("[global]\ncert = hospital.pem\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    assert pip_installer._create_certificate_variables(tmp_path) == {}
