"""Refuses a storage path or an MLflow address that would be local to one pod."""

import posixpath
from contextlib import suppress
from ipaddress import ip_address
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

from pipeline.config.job import Job, Workspace
from pipeline.config.prediction import PredictJob
from pipeline.rayjob.template import Template, Tree, main_container
from preprocess.common.errors import UserError

_POD_VOLUMES = {"emptyDir", "ephemeral"}  # These are deleted with their pod.


def require_shared_storage(job: Job | PredictJob, template: Template) -> None:
    if isinstance(job, PredictJob):
        for key, uri in job.shared_paths.items():
            if not _is_mounted(uri, template, is_written=key == "-o"):
                raise UserError(
                    f"{key} {uri} is on no {'writable, ' * (key == '-o')}lasting volume that the "
                    f"head and the workers of {template.name} mount; "
                    "mount one with --template, or give a URI such as s3://BUCKET/PREFIX"
                )
    elif not _is_mounted(job.storage_uri, template, is_written=True):
        raise UserError(
            f"storage={job.storage_uri} is on no writable, lasting volume that the head and the "
            f"workers of {template.name} mount, so it would die with a pod; "
            "mount one with --template, or set storage=s3://BUCKET/PREFIX"
        )


def tracking_host(job: Workspace) -> str:
    try:
        return urlsplit(job.tracking_uri).hostname or ""
    except ValueError as error:
        raise UserError(f"the tracking URI {job.tracking_uri} is no URI: {error}") from error


def require_external_registry(job: Workspace) -> None:
    if _is_loopback(tracking_host(job)):
        raise UserError(
            f"the registry at {job.tracking_uri} would be the head's own pod; set "
            "mlflow.tracking_uri to the server's name in the cluster, such as http://mlflow:5000"
        )


def _is_mounted(uri: str, template: Template, is_written: bool) -> bool:
    """Object storage needs no mount."""
    if not uri.startswith("file://"):
        return True
    path = PurePosixPath(posixpath.normpath(unquote(uri.removeprefix("file://"))))
    return all(_is_shared(path, pod, is_written) for pod in template.ray_pods)


def _is_shared(path: PurePosixPath, pod: Tree, is_written: bool) -> bool:
    mounts = main_container(pod).get("volumeMounts") or []
    by_folder = {PurePosixPath(mount["mountPath"]): mount for mount in mounts}
    mount = next((by_folder[f] for f in (path, *path.parents) if f in by_folder), None)
    if mount is None or (is_written and mount.get("readOnly")):
        return False
    volumes = (v for v in pod["spec"].get("volumes") or [] if v["name"] == mount["name"])
    return any(map(_POD_VOLUMES.isdisjoint, volumes))


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host.rstrip(".").rpartition(".")[2] == "localhost"
