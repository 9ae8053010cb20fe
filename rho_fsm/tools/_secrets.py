"""Recognises the files in which people usually keep secrets."""

import re
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

# Each is matched against the end of a path, in lower case.
_SECRET_PATHS = (
    *(".env", ".env.*", ".env-*", ".env_*", "*.env", ".envrc", ".dev.vars"),
    *("*.pem", "*.key", "*.p8", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.kdbx"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", ".ssh/*", ".gnupg/*"),
    *(".netrc", "_netrc", ".npmrc", ".pypirc", ".pgpass", ".my.cnf", ".htpasswd", ".vault-token"),
    *(".git-credentials", ".git/config", ".aws/*", ".azure/*", ".kube/*", "kubeconfig"),
    *(".docker/config.json", ".config/gcloud/*", ".config/gh/hosts.yml"),
    *("*.tfvars", "*.tfstate", "*.tfstate.backup", ".*_history", "client_secret*.json"),
    *("credentials", "credentials.toml", "*credentials.json", ".secrets", ".secrets/*"),
    *("secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml"),
)
_TEMPLATES = (".example", ".sample", ".template", ".dist", ".pub")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY|PuTTY-User-Key-File|AGE-SECRET-KEY-1")
_SEARCHED_BYTES = 2**20


def may_hold_secrets(root: Path, path: str, file: Path) -> bool:
    """Whether `file`, to which `path` leads, is secret under any name that we can find for it."""
    if _is_secret_name(root / path) or _is_secret_name(file):
        return True
    if not file.exists():
        return False
    # `.env` is often a link, and the model may ask for the file at its other end.
    for neighbour in {*root.iterdir(), *file.parent.glob(".env*")}:
        with suppress(OSError):
            if neighbour.samefile(file) and _is_secret_name(neighbour):
                return True
    with file.open("rb") as stream:
        return bool(_PRIVATE_KEY.search(stream.read(_SEARCHED_BYTES)))


def _is_secret_name(file: Path) -> bool:
    written = file.as_posix().lower()
    return not written.endswith(_TEMPLATES) and any(
        fnmatchcase(written if "/" in pattern else "/" + file.name.lower(), f"*/{pattern}")
        for pattern in _SECRET_PATHS
    )
