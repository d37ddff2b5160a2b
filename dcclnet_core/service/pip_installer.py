"""Jobs that install or download the engine's requirements with pip. They require no other installed package."""

import errno
import importlib
import math
import os
import re
import ssl
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from urllib.error import HTTPError

from dcclnet_core.cli.console import print_line
from dcclnet_core.downloads.certificates import load_certificates, read_certificate_bundle
from dcclnet_core.downloads.pip_output import INSTALLING_EVENT_KIND, PipOutputParser
from dcclnet_core.downloads.watchdog import (
    CERTIFICATE_FAILURE_MESSAGE,
    DownloadWatchdog,
    create_download_error,
    is_certificate_failure,
)
from dcclnet_core.errors import EngineError, InputError
from dcclnet_core.schemas.events import Event, EventCallback, ignore_event
from dcclnet_core.utils.requirements import (
    get_torch_requirement,
    is_requirement_satisfied,
    pin_if_satisfied,
    read_requirements,
)

_ISOLATION_OPTIONS = ("-I",) if sys.flags.isolated else ()
_PIP_COMMAND = (sys.executable, *_ISOLATION_OPTIONS, "-X", "utf8", "-u", "-m", "pip")
_NETWORK_OPTIONS = ("--timeout", "10", "--retries", "1")
_CONNECTION_ERROR_PATTERN = re.compile(
    r"Retrying \(|Could not fetch URL|HTTP error|(Proxy|SSL|Connection|Timeout)Error"
)
_NO_DISTRIBUTION_PATTERN = re.compile(r"No matching distribution found for (\S+)")


def check_connection(
    on_event: EventCallback, *, resource_name: str, url: str, certificate_directory: str
) -> dict[str, str]:
    """Check, with a short timeout, that pip's index and one other URL respond, before an external installer runs.

    Args:
        on_event: Unused.
        resource_name: The name of the download at `url`, for the error message.
        url: The other URL that the installer needs.
        certificate_directory: The directory in which to write a CA bundle for the installer.

    Returns:
        The environment variables that make the installer's pip use that bundle.

    Raises:
        EngineError: The index or `url` is unreachable.
    """
    variables = _create_certificate_variables(Path(certificate_directory))
    _probe_index(variables)
    _probe_url(resource_name, url)
    return variables


def install_requirements(
    on_event: EventCallback,
    *,
    constraints_path: str,
    wheel_directory: str | None,
    torch_index_url: str | None = None,
    replace_torch: bool = False,
) -> None:
    """Install the unsatisfied requirements, without changing the versions of the satisfied ones.

    Args:
        on_event: Receives pip's progress.
        constraints_path: A pip constraints file.
        wheel_directory: A directory of wheels to install offline, or None to download.
        torch_index_url: The index that has the torch build for this computer, or None for pip's default index. It is
            used if torch is missing, or with `replace_torch`.
        replace_torch: Whether to uninstall the current torch build first.

    Raises:
        EngineError: An index is unreachable, or pip failed.
        OSError: The disk is full.
    """
    if not replace_torch and all(map(is_requirement_satisfied, read_requirements())):
        return
    with _open_pip(on_event, wheel_directory) as run_pip:
        torch_requirement = get_torch_requirement()
        constraint_options = ["--constraint", constraints_path]
        if torch_index_url and (replace_torch or not is_requirement_satisfied(torch_requirement)):
            try:
                _probe_url("PyTorch", torch_index_url)
            except EngineError:
                if replace_torch:
                    raise
                # The network may allow only the default index. `inspect_environment` then reports a wrong build.
                torch_index_url = None
        if replace_torch:
            _uninstall_torch(on_event)
        if torch_index_url and not is_requirement_satisfied(torch_requirement):
            run_pip(["install", torch_requirement, "torchvision", "--index-url", torch_index_url, *constraint_options])
        run_pip(["install", *_list_pinned_requirements(), *constraint_options])


def download_wheels(
    on_event: EventCallback, *, constraints_path: str, output_directory: str, torch_index_prefix: str
) -> None:
    """Download the wheels of the installed versions, for offline installation on another computer.

    Args:
        on_event: Receives pip's progress.
        constraints_path: A pip constraints file.
        output_directory: The directory for the wheels.
        torch_index_prefix: The URL of PyTorch's indexes, to which the build name is appended. A version such as
            2.8.0+cu128 is available only there.

    Raises:
        EngineError: An index is unreachable, or pip failed.
        OSError: The disk is full.
    """
    requirements = [*_list_pinned_requirements(), f"torchvision=={metadata.version('torchvision')}"]
    torch_build = metadata.version("torch").partition("+")[2]
    options = ["--constraint", constraints_path, "--dest", output_directory]
    with _open_pip(on_event, None) as run_pip:
        if torch_build:
            _probe_url("PyTorch", torch_index_prefix)
            options += ["--extra-index-url", f"{torch_index_prefix}{torch_build}"]
        run_pip(["download", *requirements, *options])


def _list_pinned_requirements() -> list[str]:
    """Pin the satisfied requirements, or pip could replace a torch build for this GPU with a newer, unsuitable one."""
    return [pin_if_satisfied(requirement) for requirement in read_requirements()]


def _probe_index(variables: Mapping[str, str]) -> None:
    """Download a small package under the stall timeout, which a larger index page could exceed on a slow link."""
    with tempfile.TemporaryDirectory() as directory:
        arguments = ["download", "packaging", "--no-deps", "--no-cache-dir", "--dest", directory, *_NETWORK_OPTIONS]
        exit_status, output = _run_pip(arguments, ignore_event, variables, is_probe=True)
    if exit_status and _CONNECTION_ERROR_PATTERN.search(output):
        raise _create_pip_error(output, None)


def _probe_url(resource_name: str, url: str) -> None:
    context = ssl.create_default_context()  # includes the Windows store; truststore may not be installed yet
    load_certificates(context)
    request = urllib.request.Request(url, method="HEAD")
    try:
        DownloadWatchdog().run_with_timeout(
            resource_name, lambda: urllib.request.urlopen(request, context=context).close()
        )
    except OSError as error:
        # An HTTP or TLS error shows that the server responds. pip may trust a certificate that urllib does not, such
        # as one in the macOS keychain.
        if not (isinstance(error, HTTPError) or isinstance(getattr(error, "reason", None), ssl.SSLError)):
            raise create_download_error(resource_name) from error


def _create_certificate_variables(directory: Path) -> dict[str, str]:
    """Point pip at the system's and the user's CA certificates, unless its configuration already names a bundle."""
    configuration = subprocess.run([*_PIP_COMMAND, "config", "list"], capture_output=True).stdout
    if b".cert=" in configuration:
        return {}
    bundle = read_certificate_bundle()
    if not bundle:
        return {}
    bundle_path = directory / "certificates.pem"
    bundle_path.write_bytes(bundle)
    # In pip's HTTP library, REQUESTS_CA_BUNDLE overrides PIP_CERT. The bundle includes the user's file of that name.
    return {"PIP_CERT": str(bundle_path), "REQUESTS_CA_BUNDLE": str(bundle_path)}


def _uninstall_torch(on_event: EventCallback) -> None:
    on_event(Event(INSTALLING_EVENT_KIND, "Uninstalling the present build of PyTorch."))
    exit_status, output = _run_pip(["uninstall", "--yes", "torch", "torchvision"], on_event, {})
    if exit_status:
        raise _create_pip_error(output, None)


@contextmanager
def _open_pip(on_event: EventCallback, wheel_directory: str | None) -> Iterator[Callable[[Sequence[str]], None]]:
    """Yield a function that runs pip offline on `wheel_directory`, or else online after probing the index."""
    with tempfile.TemporaryDirectory() as certificate_directory:
        variables: dict[str, str] = {}
        if not wheel_directory:
            variables = _create_certificate_variables(Path(certificate_directory))
            _probe_index(variables)

        def run_pip(arguments: Sequence[str]) -> None:
            source_options = ("--no-index", "--find-links", wheel_directory) if wheel_directory else _NETWORK_OPTIONS
            exit_status, output = _run_pip([*arguments, *source_options], on_event, variables)
            if exit_status:
                raise _create_pip_error(output, wheel_directory)
            importlib.invalidate_caches()

        yield run_pip


def _build_pip_command(arguments: Sequence[str]) -> list[str]:
    command = [*_PIP_COMMAND, *arguments, "--no-input", "--disable-pip-version-check"]
    if arguments[0] != "uninstall":
        progress_bar = "raw" if is_requirement_satisfied("pip>=24.1") else "off"
        command += ["--only-binary", ":all:", "--progress-bar", progress_bar]
    if is_requirement_satisfied("pip>=23.3") and not is_requirement_satisfied("pip>=24.2"):
        command.append("--use-feature=truststore")  # the Windows and macOS stores, which later versions always use
    return command


def _run_pip(
    arguments: Sequence[str], on_event: EventCallback, variables: Mapping[str, str], *, is_probe: bool = False
) -> tuple[int, str]:
    """Run pip, and return its exit status and output.

    pip prints nothing while it reads an index page or a small file, so the stall timeout applies only to a probe and
    to a download with progress lines. pip's socket timeout ends any other stall.
    """
    process = subprocess.Popen(
        _build_pip_command(arguments),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env={**os.environ, **variables},
    )
    watchdog = DownloadWatchdog()
    parser = PipOutputParser()
    output_lines: list[str] = []
    default_timeout_seconds = None if is_probe else math.inf

    def read_output() -> int:
        watchdog.reset_timeout(default_timeout_seconds)
        previous_progress = None
        for line in process.stdout or ():
            if event := parser.parse_line(line):
                on_event(event)
                progress = event.details.get("progress")
                if progress is None or progress >= 1:
                    watchdog.reset_timeout(default_timeout_seconds)
                elif progress != previous_progress:  # pip repeats the last line whenever it resumes
                    watchdog.reset_timeout()
                previous_progress = progress
            if not (event and event.details):
                print_line(line.rstrip())
                output_lines.append(line)
        return process.wait()

    try:
        exit_status = watchdog.run_with_timeout("The packages", read_output)
        return exit_status, "".join(output_lines)
    finally:
        process.kill()


def _create_pip_error(output: str, wheel_directory: str | None) -> Exception:
    if "No space left" in output:
        return OSError(errno.ENOSPC, "No space left on device")
    if re.search("Permission denied|Access is denied", output):
        return EngineError(
            "environment-not-writable",
            "The packages could not be written: the Python directory {path} is read-only or in use.",
            path=sys.prefix,
        )
    if "ResolutionImpossible" in output:
        return EngineError(
            "dependency-conflict",
            "The packages would have to replace one whose version is pinned. Use another Python environment.",
        )
    no_distribution_match = _NO_DISTRIBUTION_PATTERN.search(output)
    if wheel_directory and no_distribution_match:
        return InputError(
            "wheel-not-found",
            "{path} has no {requirement} for this computer. "
            "Prepare the directory on a computer with the same operating system and the same version of Slicer.",
            path=wheel_directory,
            requirement=no_distribution_match[1],
        )
    if is_certificate_failure(output):
        return create_download_error("The packages", CERTIFICATE_FAILURE_MESSAGE)
    if _CONNECTION_ERROR_PATTERN.search(output) or "(from versions: none)" in output:
        return create_download_error("The packages")
    if no_distribution_match:
        return EngineError(
            "distribution-not-found",
            "There is no {requirement} for this Python. Use another Python environment.",
            requirement=no_distribution_match[1],
        )
    return EngineError("pip-failed", "The packages could not be installed. The log contains pip's output.")
