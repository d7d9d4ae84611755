"""The MLflow pod's command and environment, on a real PostgreSQL and an S3 server."""

import base64
import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from types import SimpleNamespace

import psycopg
import pytest

from pipeline.cli import main
from tests.k8s.support import container, documents, head, manifest, program
from tests.support import ROOT, small_settings, wait_for
from tests.support.forks import Fork
from tests.support.servers import LOOPBACK, PROGRAMS, S3Server, free_port, serving

pytestmark = pytest.mark.cluster

SERVER, SERVICE, _ = documents((ROOT / "k8s/mlflow/server.yaml").read_text())
DATABASE, DATABASE_SERVICE, _ = documents((ROOT / "k8s/mlflow/postgres.yaml").read_text())
HOST = f"{SERVICE['metadata']['name']}:{SERVICE['spec']['ports'][0]['port']}"
[CONFIG] = documents((ROOT / "k8s/mlflow/login.yaml").read_text())
SECRETS = {
    "mlflow": {"password": "p@ss:w/rd%20 #", "artifacts": "s3://hot/mlflow"},
    "mlflow-login": {
        "username": "admin",
        "password": "l0g:in %(x)s $(NAMESPACE) \"'\\ #;",
        "session-key": "made-up session key",
    },
}
LOGIN = SECRETS["mlflow-login"]["username"], SECRETS["mlflow-login"]["password"]
MODELS = "/api/2.0/mlflow/registered-models/search"


def hot_in_a_pod(port, variables, folder, *arguments, status=0):
    """`hot`, with no S3 credentials, and with the Service's name leading to the server."""
    variables = variables | {"MLFLOW_TRACKING_URI": f"http://{HOST}", "no_proxy": "*"}
    with Fork(_hot_in_a_pod, port, [*map(str, arguments)], cwd=folder, env=variables) as pod:
        assert pod.wait() == status and "Traceback" not in pod.stderr, pod.stderr
        return SimpleNamespace(stdout=pod.stdout, stderr=pod.stderr)


def _hot_in_a_pod(server_port, arguments):
    def resolve_service(host, port, *rest, **options):
        return resolve(
            LOOPBACK, server_port if f"{host}:{port}" == HOST else port, *rest, **options
        )

    resolve, socket.getaddrinfo = socket.getaddrinfo, resolve_service
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    sys.argv = ["hot", *arguments]
    main()


def environment(workload):
    """What the kubelet would give the workload's container."""

    def value(entry):
        match entry:
            case {"value": text}:
                return text
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return SECRETS[name][key]
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}:
                return "chemistry"
        pytest.fail(f"no value for {entry}")

    return {entry["name"]: value(entry) for entry in container(workload["spec"])["env"]}


def command(workload):
    given, variables = container(workload["spec"]), environment(workload)
    name, *arguments = given["command"] + given["args"]
    expanded = (re.sub(r"\$\((\w+)\)", lambda use: variables[use[1]], text) for text in arguments)
    return [PROGRAMS / name, *expanded]


@contextmanager
def postgres(folder):
    """With the user, password and database that its image would make. Gives a client's options."""
    given, port = environment(DATABASE), free_port()
    (folder / "password").write_text(given["POSTGRES_PASSWORD"])
    not_root = ["unshare", "--user", "--map-user=nobody"] if os.geteuid() == 0 else []
    initialise = [
        *(*not_root, program("initdb"), "--no-sync", "--auth=scram-sha-256", "--encoding=UTF8"),
        *(f"--username={given['POSTGRES_USER']}", f"--pwfile={folder}/password", folder / "data"),
    ]
    subprocess.run(initialise, check=True)
    start = [*not_root, program("postgres"), "-D", folder / "data", "-h", LOOPBACK, "-p", port]
    access = {"host": LOOPBACK, "port": port, "user": given["POSTGRES_USER"]}
    access |= {"password": given["POSTGRES_PASSWORD"], "autocommit": True}

    def connect():
        with suppress(psycopg.OperationalError):
            return psycopg.connect(dbname="postgres", **access)

    with serving([*start, "-k", ""], port, log=folder / "postgres.log") as process:
        try:
            with wait_for(connect) as connection:
                connection.execute(f"CREATE DATABASE {given['POSTGRES_DB']}")
            yield access | {"dbname": given["POSTGRES_DB"]}
        finally:
            process.send_signal(signal.SIGINT)  # Its children are outside its process group.
            process.wait()


def status(port, path, host=HOST, login=None, method="GET"):
    headers = {"Host": host}
    if login:
        headers["Authorization"] = b"Basic " + base64.b64encode(":".join(login).encode())
    connection = HTTPConnection(LOOPBACK, port, timeout=120)
    try:
        connection.request(method, path, headers=headers)
        return connection.getresponse().status
    finally:
        connection.close()


def probe(port, kind):
    return status(port, container(SERVER["spec"])[kind]["httpGet"]["path"], "10.1.2.3:5000")


def unready(stack, **changes):
    """Why the readiness probe fails. It is empty if the pod is ready."""
    name, *arguments = container(SERVER["spec"])["readinessProbe"]["exec"]["command"]
    variables = stack.variables | changes
    done = subprocess.run([PROGRAMS / name, *arguments], env=variables, capture_output=True)
    assert bool(done.returncode) == bool(done.stderr)
    return done.stderr.decode()


def mounted(path, folder):
    """Writes the ConfigMap's file that the pod has at this path, and gives its place here."""
    [volume] = SERVER["spec"]["template"]["spec"]["volumes"]
    [mount] = container(SERVER["spec"])["volumeMounts"]
    assert volume == {"name": mount["name"], "configMap": {"name": CONFIG["metadata"]["name"]}}
    name = path.removeprefix(f"{mount['mountPath']}/")
    (folder / name).write_text(CONFIG["data"][name])
    return str(folder / name)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    with postgres(folder) as database, S3Server(folder) as s3:
        # Only the addresses and a path differ from the pod's. The image turns telemetry off.
        variables = environment(SERVER) | s3.environment
        variables |= {"MLFLOW_HOST": LOOPBACK, "MLFLOW_PORT": str(port)}
        variables |= {"PGHOST": LOOPBACK, "PGPORT": str(database["port"])}
        variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
        variables["MLFLOW_AUTH_CONFIG_PATH"] = mounted(variables["MLFLOW_AUTH_CONFIG_PATH"], folder)
        log = folder / "mlflow.log"
        with serving(command(SERVER), port, variables, log=log, cwd=folder):
            assert probe(port, "startupProbe") == 200
            yield SimpleNamespace(port=port, database=database, s3=s3, log=log, variables=variables)


def test_the_addresses_that_these_tests_replace_are_the_services():
    given, [port] = environment(SERVER), container(SERVER["spec"])["ports"]
    assert (given["MLFLOW_HOST"], int(given["MLFLOW_PORT"])) == ("0.0.0.0", port["containerPort"])
    assert given["PGHOST"] == DATABASE_SERVICE["metadata"]["name"]
    assert DATABASE_SERVICE["spec"]["ports"][0]["port"] == 5432 and "PGPORT" not in given


@pytest.mark.parametrize("login", [None, ("admin", "password1234"), ("admin", "password")])
@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", MODELS),
        ("POST", "/api/2.0/mlflow/model-versions/create"),
        ("PUT", "/api/2.0/mlflow-artifacts/artifacts/0/model.py"),
        ("POST", "/api/2.0/mlflow/users/create"),
    ],
)
def test_no_login_and_mlflows_old_default_passwords_are_refused(stack, method, path, login):
    assert status(stack.port, path, login=login, method=method) == 401


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "it asks for a login"),
        ({"MLFLOW_TRACKING_USERNAME": "admin", "MLFLOW_TRACKING_PASSWORD": "hunter2"}, "refused"),
    ],
)
def test_a_job_without_the_login_stops_before_any_work(stack, pcqm, tmp_path, variables, words):
    job = small_settings(pcqm, tmp_path, "train.workers=1")
    stderr = hot_in_a_pod(stack.port, variables, tmp_path, "run", *job, status=2).stderr
    assert words in stderr and "Secret mlflow-login" in stderr and "hunter2" not in stderr
    assert not [*tmp_path.glob("shards/*/*.arrow"), *tmp_path.glob("runs/*")]


def test_a_run_goes_through_the_service_into_postgres_and_s3(stack, pcqm, tmp_path):
    pod = partial(hot_in_a_pod, stack.port, environment({"spec": head(manifest())}), tmp_path)
    job = small_settings(pcqm, "work", "train.workers=1", "train.steps=2", "train.log_every=1")

    done = pod("run", *job, "--json")
    pod("models", "pull", (report := json.loads(done.stdout))["model_uri"], "pulled")

    [stored] = tmp_path.glob("work/runs/*/model/weights.safetensors")
    [key] = (key for key in stack.s3.keys("mlflow/") if key.endswith("weights.safetensors"))
    [pulled] = (tmp_path / "pulled").rglob("weights.safetensors")
    assert stack.s3.read(key) == pulled.read_bytes() == stored.read_bytes()
    with psycopg.connect(**stack.database) as connection:

        def rows(query):
            return connection.execute(query).fetchall()

        assert rows("SELECT name, version FROM model_versions") == [("pcqm4m-tiny", 1)]
        assert rows("SELECT run_uuid, status FROM runs") == [(report["run_id"], "FINISHED")]
        assert rows("SELECT count(*) FROM metrics WHERE key = 'loss'") == [(2,)]
        assert rows("SELECT username FROM users") == [("admin",)]  # So it outlives the pod.
        tables = rows("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        cells = [cell for (t,) in tables for row in rows(f'SELECT * FROM "{t}"') for cell in row]
    written = [text.encode() for text in (done.stdout, done.stderr, *map(str, cells))]
    written += [file.read_bytes() for file in [stack.log, *tmp_path.rglob("*")] if file.is_file()]
    written += map(stack.s3.read, stack.s3.keys("mlflow/"))
    for secret in SECRETS.values():  # Its start, which no escaping would change.
        assert not any(secret["password"][:7].encode() in content for content in written)


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        (HOST, 200),
        ("mlflow.chemistry:5000", 200),
        ("mlflow.chemistry.svc:5000", 200),
        ("mlflow.chemistry.svc.cluster.local:5000", 200),
        ("localhost:8080", 200),
        ("mlflow.example:5000", 403),
    ],
)
def test_only_the_services_names_are_answered(stack, host, expected):
    assert status(stack.port, MODELS, host, LOGIN) == expected


def test_a_secret_that_mlflow_does_not_take_leaves_the_pod_unready(stack):
    assert "answers 401" in unready(stack, MLFLOW_AUTH_ADMIN_PASSWORD="changed in the Secret only")
    assert "must be ASCII" in unready(stack, MLFLOW_AUTH_ADMIN_PASSWORD="größer als zwölf Zeichen")


def test_without_its_database_the_pod_is_alive_but_not_ready(stack):
    assert not unready(stack)
    name = stack.database["dbname"]
    with psycopg.connect(**stack.database | {"dbname": "postgres"}) as admin:
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        sessions = "SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE datname = %s"
        admin.execute(sessions, [name])
        try:
            assert "answers 50" in unready(stack)
            assert probe(stack.port, "livenessProbe") == 200
        finally:
            admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    assert not unready(stack)
