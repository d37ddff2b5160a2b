"""The Set-up panel, driven through its widgets, with real pip, temporary virtual environments and local servers."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
import time
import venv
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
from safetensors.torch import save_file

from dcclnet_core.config.pretrained import PRETRAINED_WEIGHTS
from dcclnet_core.downloads import watchdog
from dcclnet_core.errors import EngineError
from dcclnet_core.service import torch_build
from DCCLNetSlicerLib.app import slicer_api
from DCCLNetSlicerLib.client import dependency_installer
from DCCLNetSlicerLib.presenters.setup import SetupPresenter

from harness import scenes
from harness.application import write_launcher
from harness.download_server import create_certificate_authority
from harness.nvidia_smi import write_nvidia_smi
from harness.user import process_events

HOST_SITE_PACKAGES = Path(sysconfig.get_path("purelib"))


@pytest.fixture(autouse=True)
def blocked_network(app, monkeypatch, tmp_path):
    """Route HTTPS requests to a local proxy port that refuses connections."""
    for name in [name for name in os.environ if name.upper().startswith("PIP_") or "proxy" in name.lower()]:
        monkeypatch.delenv(name)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{unused_socket.getsockname()[1]}")
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "no weights"))
        app.startup_environment = dict(os.environ)
        yield


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    """Create a Hugging Face cache with untrained weights under the real model names."""
    directory = tmp_path_factory.mktemp("hub")
    for weights in PRETRAINED_WEIGHTS:
        repository = directory / f"models--timm--{weights.model_name}"
        for subdirectory in ("refs", "snapshots/0"):
            (repository / subdirectory).mkdir(parents=True)
        (repository / "refs" / "main").write_text("0")
        save_file(
            timm.create_model(weights.model_name).state_dict(), repository / "snapshots" / "0" / "model.safetensors"
        )
    return directory


def create_environment_without(directory, *excluded_packages):
    """Clone this environment without `excluded_packages`, and return its executable and site-packages directory."""
    venv.create(directory, symlinks=True)
    (site_packages,) = directory.glob("lib/*/site-packages")
    for entry in HOST_SITE_PACKAGES.iterdir():
        if entry.name.partition("-")[0] not in excluded_packages and "editable" not in entry.name:
            (site_packages / entry.name).symlink_to(entry)
    return directory / "bin" / "python", site_packages


def create_slicer_python_without(tmp_path, *excluded_packages):
    python, site_packages = create_environment_without(tmp_path / "Slicer's Python", *excluded_packages)
    write_launcher(tmp_path / "bin", python)
    return site_packages


def write_wheel(directory, name, version, requires=""):
    """Write the wheel of a stub package and return its path."""
    directory.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        if requires:
            metadata += f"Requires-Dist: {requires}\n"
        dist_info = {"METADATA": metadata, "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n", "RECORD": ""}
        for filename, text in dist_info.items():
            wheel.writestr(f"{name}-{version}.dist-info/{filename}", text)
        wheel.writestr(f"{name}/__init__.py", "class Nifti1Image: ...")
    return wheel.filename


@pytest.fixture
def package_index(tmp_path, monkeypatch):
    """Serve a local package index and yield its root directory."""
    directory = tmp_path / "index"
    write_wheel(directory / "packaging", "packaging", "99")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    index_url = f"http://127.0.0.1:{server.server_port}/"
    monkeypatch.setenv("PIP_INDEX_URL", index_url)
    monkeypatch.setattr(slicer_api, "TORCH_INDEX_URL", index_url)
    yield directory
    server.shutdown()
    server.server_close()


def open_and_inspect(open_module):
    user = open_module(inspect_environment=True)
    user.wait_until_idle()
    return user


def wait_for_messages(user):
    user.wait_until_idle()
    return " ".join(user.get_messages())


def test_install_confirms_then_uses_pytorch_extension_and_pip(
    app, open_module, package_index, hub_cache, tmp_path, monkeypatch
):
    certificate_path, _ = create_certificate_authority(tmp_path)
    app.startup_environment["SSL_CERT_FILE"] = str(certificate_path)  # Slicer's launcher overrides this variable.
    write_nvidia_smi(tmp_path / "bin", "581.15", {"GeForce GTX 970": "5.2"})
    site_packages = create_slicer_python_without(tmp_path, "torch", "nibabel")
    calls = []
    write_wheel(package_index / "nibabel", "nibabel", "99")
    monkeypatch.setenv("HF_HUB_CACHE", str(hub_cache))

    class PyTorchUtilsLogic:
        def installTorch(self, askConfirmation=False, forceComputationBackend=None, torchVersionRequirement=None):
            print("Progress 500000000 of 2000000000")
            process_events(0.3)
            calls.append(
                (torchVersionRequirement, os.environ["PIP_CONSTRAINT"], user.setup.progress_widget.text_label.text)
            )
            assert forceComputationBackend == "cu126"
            (tmp_path / "bin" / "nvidia-smi").unlink()
            assert certificate_path.read_text() in Path(os.environ["PIP_CERT"]).read_text()
            for entry in (HOST_SITE_PACKAGES / "torch", *HOST_SITE_PACKAGES.glob("torch-*")):
                (site_packages / entry.name).symlink_to(entry)
            raise OSError("a library of torch clashes with one of Slicer")

    user = open_and_inspect(open_module)
    assert "needs a one-time set-up" in wait_for_messages(user)
    user.click(user.data.samples_button)
    assert "not set up yet" in user.get_visible_text(user.data.message_widget)
    (question,) = user.click(user.setup.install_button, False)
    assert "nibabel, torch" in question and not user.controller.is_busy
    user.click(user.setup.install_button, True)
    assert "Extensions Manager" in wait_for_messages(user)

    monkeypatch.setitem(sys.modules, "PyTorchUtils", SimpleNamespace(PyTorchUtilsLogic=PyTorchUtilsLogic))
    user.click(user.setup.install_button, True)
    assert "Ready" in wait_for_messages(user)
    assert not user.setup.install_button.visible
    assert not user.get_visible_text(user.setup.message_widget)
    ((versions, constraints, progress),) = calls
    assert versions.startswith(">=") and " " not in constraints and "500 of 2000 MB" in progress
    assert "PIP_CONSTRAINT" not in os.environ and (site_packages / "nibabel-99.dist-info").is_dir()
    assert user.controller.setup_presenter.has_weights


def test_install_never_replaces_bundled_package(open_module, package_index, tmp_path, monkeypatch):
    site_packages = create_slicer_python_without(tmp_path, "nibabel", "pydicom")
    for install_directory in (site_packages, tmp_path / "bundled"):
        shutil.unpack_archive(write_wheel(tmp_path, "pydicom", "3"), install_directory, "zip")
    monkeypatch.syspath_prepend(tmp_path / "bundled")
    write_wheel(package_index / "nibabel", "nibabel", "99", requires="pydicom>=99")
    write_wheel(package_index / "pydicom", "pydicom", "99")
    user = open_and_inspect(open_module)
    user.click(user.setup.install_button, True)
    assert "would have to replace one" in wait_for_messages(user)
    assert [entry.name for entry in site_packages.glob("pydicom-*")] == ["pydicom-3.dist-info"]


def test_offline_install_reports_hint_and_succeeds_from_bundle(open_module, hub_cache, tmp_path):
    create_slicer_python_without(tmp_path, "nibabel")
    user = open_and_inspect(open_module)
    user.click(user.setup.install_button, True)
    assert "install from a directory prepared on another computer" in wait_for_messages(user)
    assert "ProxyError" in user.click(user.setup.message_widget.log_button, None)[0]

    bundle_directory = tmp_path / "USB drive"
    bundle_directory.mkdir()
    user.click(user.setup.advanced_section.toggle_button)
    user.click(user.setup.install_offline_button, bundle_directory, True)
    assert "has no nibabel" in wait_for_messages(user)
    write_wheel(bundle_directory, "nibabel", "99")
    for number, weights_path in enumerate(hub_cache.rglob("model.safetensors")):
        (bundle_directory / f"model ({number}).safetensors").symlink_to(weights_path)
    user.click(user.setup.install_offline_button, bundle_directory, True)
    assert "Ready" in wait_for_messages(user) and user.controller.setup_presenter.has_weights


def test_watchdog_aborts_stalled_download_but_not_slow_download(monkeypatch):
    monkeypatch.setattr(watchdog, "STALL_TIMEOUT_SECONDS", 0.5)
    download_watchdog = watchdog.DownloadWatchdog()
    release_event = threading.Event()
    with pytest.raises(EngineError, match="firewall or proxy"):
        download_watchdog.run_with_timeout("Weights", release_event.wait)
    release_event.set()
    monkeypatch.setattr(watchdog, "STALL_TIMEOUT_SECONDS", 2)

    def download_slowly():
        for _ in range(50):
            time.sleep(0.05)
            download_watchdog.reset_timeout()
        return "complete"

    assert download_watchdog.run_with_timeout("Weights", download_slowly) == "complete"


def test_system_proxy_is_converted_to_environment_variable(monkeypatch):
    monkeypatch.delenv("HTTPS_PROXY")
    monkeypatch.setenv("http_proxy", "http://ward%2F7:secret@127.0.0.1:3128")  # Qt reads this variable on Linux.
    assert dependency_installer.get_system_proxy_variables() == {"HTTPS_PROXY": "http://ward%2F7:secret@127.0.0.1:3128"}


def test_unusable_gpu_is_reported_with_hint(open_module, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_nvidia_smi(tmp_path / "bin", "440.33", {"NVIDIA GeForce RTX 3060": None})
    status = wait_for_messages(open_and_inspect(open_module))
    assert "will use the processor" in status and "RTX 3060 is not used" in status
    assert "Update the NVIDIA driver" in status


@pytest.mark.parametrize("uses_external_python", [False, True])
def test_install_replaces_torch_build_without_gpu_kernels(
    app, open_module, package_index, tmp_path, monkeypatch, uses_external_python
):
    """The environment's torch is a stub package, so the result of the `inspect` job is mocked."""
    python, site_packages = create_environment_without(tmp_path / "environment", "torch", "torchvision", "timm")
    write_launcher(tmp_path / "bin", python)
    for name in ("torch", "torchvision", "timm"):
        write_wheel(package_index / "cu126" / name, name, "98+cu126")
        wheel = write_wheel(tmp_path, name, "99+cu130")
        shutil.unpack_archive(wheel, site_packages, "zip")
        (site_packages / f"{name}-99+cu130.dist-info" / "RECORD").write_text(
            "\n".join(zipfile.ZipFile(wheel).namelist())
        )
    write_nvidia_smi(tmp_path / "bin", "581.15", {"GeForce GTX 1080": "6.1"})
    gpus = torch_build.query_gpus()
    calls = []
    unused_gpu = {
        "name": gpus[0].name,
        "remark": "",
        "obstacle": torch_build.diagnose_unused_gpu(gpus, (13, 0), has_probe_failed=True),
    }
    device = {"kind": "cpu", "name": "2 threads", "choices": ["cpu"], "unused_card": unused_gpu}

    def inspect_environment(presenter):
        backend = torch_build.select_backend(gpus)
        presenter.environment_info = {"missing": [], "isolated": True, "torch_backend": backend, "device": device}
        yield from ()

    installer = SimpleNamespace(
        uninstallTorch=lambda: calls.append("uninstall"),
        installTorch=lambda forceComputationBackend, **options: calls.append(forceComputationBackend),
    )
    monkeypatch.setattr(slicer_api, "create_torch_installer", lambda: installer)
    monkeypatch.setattr(SetupPresenter, "_inspect_environment", inspect_environment)
    monkeypatch.setattr(SetupPresenter, "_missing_weights", [])
    if uses_external_python:
        slicer_api.set_setting("Python", str(python))
        app.startup_environment["PIP_INDEX_URL"] = os.environ["PIP_INDEX_URL"]
    user = open_and_inspect(open_module)
    status = wait_for_messages(user)
    assert "GTX 1080 is not used" in status and "Press Set up to install the cu126 build" in status
    assert "cu126" not in user.controller.setup_presenter.format_install_prompt(tmp_path)
    (question,) = user.click(user.setup.install_button, True)
    user.wait_until_idle()
    assert "cu126 build" in question and not user.get_visible_text(user.setup.message_widget)
    if uses_external_python:
        assert [entry.name for entry in site_packages.glob("torch-*")] == ["torch-98+cu126.dist-info"] and not calls
    else:
        assert calls == ["uninstall", "cu126"]


def test_external_python_is_isolated_from_slicer_environment(user, tmp_path, monkeypatch):
    python, _ = create_environment_without(tmp_path / "my env")
    (tmp_path / "bundled" / "numpy").mkdir(parents=True)
    (tmp_path / "bundled" / "numpy" / "__init__.py").write_text("raise ImportError('the wrong numpy')")
    monkeypatch.setenv("PYTHONHOME", str(tmp_path / "bundled"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "bundled"))
    assert subprocess.run([python, "-c", "pass"], capture_output=True).returncode

    user.click(user.setup.advanced_section.toggle_button)
    user.enter_text(user.setup.python_edit, str(tmp_path / "missing"))
    assert "There is no Python" in wait_for_messages(user)
    user.enter_text(user.setup.python_edit, f'"{tmp_path / "my env"}"')
    user.controller.setup_presenter.inspection_task_runner.cancel()
    scenes.load_phantoms(tmp_path / "data", labeled_seeds=[0])
    user.click(user.data.add_scene_button)
    user.wait_until_idle()
    assert user.get_table_rows()[0][-1] == "OK"


def test_macos_prompts_for_external_python_and_creates_virtual_environment(open_module, monkeypatch):
    monkeypatch.setattr("DCCLNetSlicerLib.presenters.setup.sys", SimpleNamespace(platform="darwin"))
    user = open_and_inspect(open_module)
    assert "python.org" in wait_for_messages(user) and not user.setup.install_button.visible
    user.click(user.setup.select_python_button, Path(sys.executable).resolve())
    user.wait_until_idle()
    presenter = user.controller.setup_presenter
    if not presenter.missing_packages or presenter.environment_info["isolated"]:
        pytest.skip("the base interpreter of this environment needs no virtual environment")
    (question,) = user.click(user.setup.install_button, True)
    assert "a new Python environment" in question and "could not be downloaded" in wait_for_messages(user)
    assert presenter.engine.external_python == str(user.controller.workspace.python_directory / "bin" / "python")
