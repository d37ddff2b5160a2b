"""Collect the CA certificates of the system and of the user.

Slicer's launchers set SSL_CERT_FILE to Slicer's own bundle. That replaces the user's value and, on Linux, hides the
system's bundle from OpenSSL, so the CA of a proxy that inspects TLS would not be trusted.
"""

import os
import ssl
import sys
from contextlib import suppress
from pathlib import Path

USER_BUNDLE_VARIABLE = "DCCLNET_SSL_CERT_FILE"
"""The environment variable that preserves the user's SSL_CERT_FILE, which Slicer's launcher overwrites."""
_BUNDLE_VARIABLES = ("SSL_CERT_FILE", USER_BUNDLE_VARIABLE, "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_LINUX_BUNDLE_PATHS = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Arch
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # Fedora, RHEL
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",  # Alpine
)


def load_certificates(context: ssl.SSLContext) -> list[Path]:
    """Add the Linux system bundle, and the bundles that environment variables name, to an SSL context.

    Args:
        context: The context to modify. The Windows and macOS stores are not files, so it must consult those itself.

    Returns:
        The files that were loaded. Missing and invalid files are skipped.
    """
    bundle_names = [os.environ.get(variable, "") for variable in _BUNDLE_VARIABLES]
    if sys.platform == "linux":
        bundle_names += _LINUX_BUNDLE_PATHS
    paths = [Path(name) for name in bundle_names if name]
    for directory in filter(None, os.environ.get("SSL_CERT_DIR", "").split(os.pathsep)):
        paths += Path(directory).glob("????????.[0-9]")  # OpenSSL's hashed file names
    loaded_paths = []
    for path in dict.fromkeys(paths):
        with suppress(OSError):  # OpenSSL, too, skips a default bundle that is missing or invalid
            context.load_verify_locations(path)
            loaded_paths.append(path)
    return loaded_paths


def read_certificate_bundle() -> bytes:
    """Return the concatenated files of `load_certificates`, for a program that accepts only one bundle."""
    return b"\n".join(path.read_bytes() for path in load_certificates(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)))
