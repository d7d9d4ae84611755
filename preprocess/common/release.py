"""Checks that all hosts of a cluster have the same release of hot and the same storage."""

import socket
from importlib import metadata

from preprocess.common.errors import UserError


def release() -> str:
    return metadata.version("higher-order-transformers")


def require_release(expected: str, where: str) -> None:
    if release() != expected:
        raise UserError(
            f"the job comes from higher-order-transformers {expected}, but {where} has "
            f"{release()}; install the same version on both"
        )


def this_host() -> str:
    return f"the host {socket.gethostname()}"


def unshared_storage_error(folder: object, key: str = "storage") -> UserError:
    return UserError(
        f"{this_host()} cannot see {folder}; set {key} to a location that all hosts share, "
        "such as s3://BUCKET/PREFIX"
    )
