"""Who may use the job's Ray cluster, and how the job logs in to MLflow."""

from copy import deepcopy
from importlib.metadata import version

from pipeline.rayjob.template import Template, Tree, main_container

# The Secret is optional, since a server of this name may be the user's own, with another login.
MLFLOW_LOGIN: list[Tree] = [
    {
        "name": f"MLFLOW_TRACKING_{key.upper()}",
        "valueFrom": {"secretKeyRef": {"name": "mlflow-login", "key": key, "optional": True}},
    }
    for key in ("username", "password")
]


def set_mlflow_login(template: Template, host: str) -> None:
    """Only the server of k8s/mlflow in the job's namespace is sent its login. A template's own
    login is kept."""
    is_ours = host in _service_names(template)
    for container in map(main_container, template.ray_pods):
        variables = [entry for entry in container.get("env") or [] if entry not in MLFLOW_LOGIN]
        names = {entry.get("name") for entry in variables}
        has_own = names & {"MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"}
        if is_ours and not has_own:
            variables += [deepcopy(entry) for entry in MLFLOW_LOGIN if entry["name"] not in names]
        container["env"] = variables


def require_ray_token(template: Template) -> None:
    """Otherwise any pod could run code through the Jobs API, with the job's credentials."""
    head = main_container(template.ray_pods[0])
    has_own = any(entry.get("name") == "RAY_AUTH_MODE" for entry in head.get("env") or [])
    if not (has_own or template.cluster.get("authOptions")):
        # KubeRay makes a token only if `rayVersion` says that Ray can take one.
        template.cluster.update(authOptions={"mode": "token"}, rayVersion=version("ray"))


def _service_names(template: Template) -> set[str]:
    namespace = (template.ray_job.get("metadata") or {}).get("namespace")
    domains = ["", ".svc", ".svc.cluster.local"] if namespace else []
    return {"mlflow", *(f"mlflow.{namespace}{domain}" for domain in domains)}
