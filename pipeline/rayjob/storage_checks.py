"""Refuses a storage path or an MLflow address that would be local to one pod."""

import posixpath
from contextlib import suppress
from ipaddress import ip_address
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

from pipeline.config.job import Job
from pipeline.rayjob.template import Template, Tree, main_container
from preprocess.common.errors import UserError

_POD_VOLUMES = {"emptyDir", "ephemeral"}  # These are deleted with their pod.


def require_shared_storage(job: Job, template: Template) -> None:
    if not job.storage_uri.startswith("file://"):
        return
    path = posixpath.normpath(unquote(job.storage_uri.removeprefix("file://")))
    if not all(_is_shared(PurePosixPath(path), pod) for pod in template.ray_pods):
        raise UserError(
            f"storage={job.storage_uri} is on no writable, lasting volume that the head and the "
            f"workers of {template.name} mount, so it would die with a pod; "
            "mount one with --template, or set storage=s3://BUCKET/PREFIX"
        )


def tracking_host(job: Job) -> str:
    try:
        return urlsplit(job.tracking_uri).hostname or ""
    except ValueError as error:
        raise UserError(f"the tracking URI {job.tracking_uri} is no URI: {error}") from error


def require_external_registry(job: Job) -> None:
    if _is_loopback(tracking_host(job)):
        raise UserError(
            f"the registry at {job.tracking_uri} would be the head's own pod; set "
            "mlflow.tracking_uri to the server's name in the cluster, such as http://mlflow:5000"
        )


def _is_shared(path: PurePosixPath, pod: Tree) -> bool:
    mounts = main_container(pod).get("volumeMounts") or []
    by_folder = {PurePosixPath(mount["mountPath"]): mount for mount in mounts}
    mount = next((by_folder[f] for f in (path, *path.parents) if f in by_folder), None)
    if mount is None or mount.get("readOnly"):
        return False
    volumes = (v for v in pod["spec"].get("volumes") or [] if v["name"] == mount["name"])
    return any(map(_POD_VOLUMES.isdisjoint, volumes))


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host.rstrip(".").rpartition(".")[2] == "localhost"
