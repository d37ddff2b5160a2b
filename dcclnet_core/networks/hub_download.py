"""Resumable, checksum-verified download of a repository's weights from the Hugging Face hub into its cache.

`hf_hub_download` is not used: it reports progress once per 10 MiB, too rarely to distinguish a slow link from a
stalled one. It also discards an interrupted download, verifies no checksum over HTTP, and accepts only a
process-wide TLS context.
"""

import re
import ssl
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import filelock
import httpx2
import truststore
from huggingface_hub import constants, hf_hub_url, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers

from dcclnet_core.downloads.certificates import load_certificates
from dcclnet_core.downloads.watchdog import (
    CERTIFICATE_FAILURE_MESSAGE,
    CONNECTION_FAILURE_MESSAGE,
    DownloadError,
    is_certificate_failure,
)
from dcclnet_core.utils import atomic_io

ProgressCallback = Callable[[int, int], None]
"""Receives the number of bytes downloaded and the file's size, which is 0 while unknown."""

WEIGHTS_FILE_NAME = "model.safetensors"
_Result = TypeVar("_Result")
_MAX_ATTEMPTS_WITHOUT_PROGRESS = 3
_RETRY_DELAY_SECONDS = 1.0
_LOCK_POLL_INTERVAL_SECONDS = 0.5
_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)
_SHA256_PATTERN = re.compile("[0-9a-f]{64}")
# The checksums of model.safetensors at the current commits of MobileNetV4 and Swin-T, for mirrors that send none.
_SHA256_BY_COMMIT = {
    "331fb803779522b685cf942e15f914fb6741c1eb": "7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4",
    "4cc3a7275b50b53a7bec45f32c236ebe64227cff": "fb01861f793143135fa0d6cd97b1631e4b33eaa3ee162bbea9e62de1c76ebac1",
}


class _FileMetadata(NamedTuple):
    commit: str
    total_bytes: int
    sha256: str | None


def find_cached_file(repository: str, cache_directory: Path | None = None) -> Path | None:
    """Look up a repository's weights file in the cache, without network access.

    Args:
        repository: The repository ID, such as `timm/<model name>`.
        cache_directory: The cache to search. None selects the Hugging Face cache.

    Returns:
        The file's path, or None if it is absent or links to a blob that does not match the SHA-256 in its name.
    """
    cache_entry = try_to_load_from_cache(repository, WEIGHTS_FILE_NAME, cache_directory)
    if not isinstance(cache_entry, str):
        return None
    path = Path(cache_entry)
    blob_name = path.readlink().name if path.is_symlink() else ""
    is_corrupt = _SHA256_PATTERN.fullmatch(blob_name) and atomic_io.compute_sha256(path) != blob_name
    return None if is_corrupt else path


def download_file(repository: str, cache_directory: Path | None, on_progress: ProgressCallback) -> Path:
    """Download and verify a repository's weights file, resuming any earlier attempt.

    Args:
        repository: The repository ID, such as `timm/<model name>`.
        cache_directory: The cache to download into. None selects the Hugging Face cache.
        on_progress: Receives the progress of this download, or of another process's download of the same file.

    Returns:
        The file's path in the cache.

    Raises:
        DownloadError: `HF_HUB_OFFLINE` is set, the connection or the server failed, or the received file is corrupt.
    """
    if constants.HF_HUB_OFFLINE:
        raise DownloadError("hub-offline", "HF_HUB_OFFLINE is set")
    repository_directory = Path(
        cache_directory or constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model")
    )
    with _create_client() as client:
        url = hf_hub_url(repository, WEIGHTS_FILE_NAME)
        metadata = _retry_request(lambda: _fetch_metadata(client, url))
        path = repository_directory / "snapshots" / metadata.commit / WEIGHTS_FILE_NAME
        partial_path = repository_directory / "blobs" / f"{metadata.commit}-{WEIGHTS_FILE_NAME}.incomplete"
        for directory in (path.parent, partial_path.parent):
            directory.mkdir(parents=True, exist_ok=True)
        with _lock_download(partial_path, lambda byte_count: on_progress(byte_count, metadata.total_bytes)):
            if find_cached_file(repository, cache_directory) != path:  # Another process may have finished it.
                _retry_request(
                    lambda: _download_remainder(client, url, partial_path, metadata.total_bytes, on_progress),
                    lambda: _get_file_size(partial_path),
                )
                _verify_download(partial_path, metadata)
                atomic_io.replace_with_retry(partial_path, path)
                atomic_io.write_bytes_atomically(repository_directory / "refs" / "main", metadata.commit.encode())
    return path


def _create_client() -> httpx2.Client:
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    load_certificates(context)
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    try:
        return httpx2.Client(verify=context, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    except (ImportError, ValueError, httpx2.InvalidURL) as error:  # A SOCKS proxy needs the socksio package.
        raise DownloadError(
            "invalid-proxy", "HTTPS_PROXY, HTTP_PROXY, ALL_PROXY or NO_PROXY has an unsupported value"
        ) from error


def _retry_request(request: Callable[[], _Result], get_byte_count: Callable[[], int] = lambda: 0) -> _Result:
    """Retry after transient errors. The limit on attempts restarts whenever the byte count reaches a new maximum."""
    failure_count = 0
    max_byte_count = get_byte_count()
    while True:
        try:
            return request()
        except httpx2.InvalidURL as error:
            raise DownloadError(
                "invalid-url", "HF_ENDPOINT or a redirect is not a valid URL ({cause})", cause=error
            ) from error
        except httpx2.HTTPError as error:
            if is_certificate_failure("".join(traceback.format_exception(error))):
                raise DownloadError("certificate-unverified", CERTIFICATE_FAILURE_MESSAGE) from error
            status_code = error.response.status_code if isinstance(error, httpx2.HTTPStatusError) else None
            failure_count += 1
            byte_count = get_byte_count()
            if byte_count > max_byte_count:
                failure_count = 0
                max_byte_count = byte_count
            if failure_count == _MAX_ATTEMPTS_WITHOUT_PROGRESS or status_code not in (None, *_TRANSIENT_STATUS_CODES):
                if status_code:
                    raise DownloadError(
                        "http-error",
                        "{host} responded with HTTP status {status_code}",
                        host=error.request.url.host,
                        status_code=status_code,
                    ) from error
                raise DownloadError(
                    "connection-failed",
                    "{cause} ({exception_name})",
                    cause=CONNECTION_FAILURE_MESSAGE,
                    exception_name=type(error).__name__,
                ) from error
        time.sleep(_RETRY_DELAY_SECONDS)


def _fetch_metadata(client: httpx2.Client, url: str) -> _FileMetadata:
    """Follow redirects up to the response that describes the file, which may itself redirect to a storage server."""
    response = client.head(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    commit = response.headers.get("X-Repo-Commit", "")
    for _ in range(client.max_redirects):
        if not response.next_request or "X-Linked-Size" in response.headers:
            break
        response = client.send(response.next_request)
        commit = response.headers.get("X-Repo-Commit", commit)
    if response.is_error:
        response.raise_for_status()
    size_header = response.headers.get("X-Linked-Size") or response.headers.get("Content-Length", "")
    if not (commit.isalnum() and size_header.isdecimal()):
        raise DownloadError(
            "unexpected-response",
            "the response from {host} is not the hub's; it may be a proxy's login page",
            host=response.url.host,
        )
    # Unlike ETag, which is opaque, X-Linked-ETag is the SHA-256 of the content.
    checksum_match = _SHA256_PATTERN.search(response.headers.get("X-Linked-ETag", ""))
    return _FileMetadata(
        commit, int(size_header), checksum_match[0] if checksum_match else _SHA256_BY_COMMIT.get(commit)
    )


def _download_remainder(
    client: httpx2.Client, url: str, path: Path, total_bytes: int, on_progress: ProgressCallback
) -> None:
    offset = _get_file_size(path)
    if offset >= total_bytes:
        return
    headers = {"Range": f"bytes={offset}-"} if offset else {}
    with client.stream("GET", url, headers=headers, follow_redirects=True) as response:
        response.raise_for_status()
        with path.open("ab" if response.status_code == httpx2.codes.PARTIAL_CONTENT else "wb") as file:
            for chunk in response.iter_bytes():
                file.write(chunk)
                file.flush()
                on_progress(file.tell(), total_bytes)
                if file.tell() > total_bytes:
                    break


def _verify_download(path: Path, metadata: _FileMetadata) -> None:
    has_wrong_size = _get_file_size(path) != metadata.total_bytes
    if has_wrong_size or (metadata.sha256 and atomic_io.compute_sha256(path) != metadata.sha256):
        path.unlink()
        raise DownloadError("corrupt-download", "the received file had the wrong size or SHA-256, and was deleted")


@contextmanager
def _lock_download(partial_path: Path, on_size_change: Callable[[int], None]) -> Iterator[None]:
    """Hold the download lock. While another process holds it, report that process's progress, to prevent a timeout."""
    lock = filelock.FileLock(partial_path.parent.with_name("download.lock"))
    previous_byte_count = 0
    while not lock.is_locked:
        try:
            lock.acquire(timeout=_LOCK_POLL_INTERVAL_SECONDS)
        except filelock.Timeout:
            byte_count = _get_file_size(partial_path)
            if byte_count != previous_byte_count:
                previous_byte_count = byte_count
                on_size_change(byte_count)
    try:
        yield
    finally:
        lock.release()


def _get_file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
