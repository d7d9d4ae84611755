apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  replicas: 1
  strategy: {type: Recreate}  # Two releases of MLflow cannot share a schema.
  selector:
    matchLabels: &labels {app.kubernetes.io/name: mlflow}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mlflow
          image: higher-order-transformers:0.2.0-cpu
          command: [mlflow, server]
          args:
            # The PG variables hold the rest, so the password is in no URI and needs no escaping.
            - --backend-store-uri=postgresql+psycopg:///mlflow
            - --artifacts-destination=$(ARTIFACTS)
            - --serve-artifacts
            - --app-name=basic-auth
            - --workers=2
            # Any other Host gets a 403. The last two are for `kubectl port-forward`.
            - "--allowed-hosts=mlflow:*,mlflow.$(NAMESPACE):*,mlflow.$(NAMESPACE).svc:*,\
              mlflow.$(NAMESPACE).svc.cluster.local:*,localhost:*,127.0.0.1:*"
          env:
            - {name: MLFLOW_HOST, value: 0.0.0.0}
            - {name: MLFLOW_PORT, value: "5000"}
            # These jobs serve MLflow's LLM features, with several processes of their own.
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            - {name: PGHOST, value: mlflow-postgres}
            - {name: PGUSER, value: mlflow}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: mlflow, key: password}
            - name: ARTIFACTS
              valueFrom:
                secretKeyRef: {name: mlflow, key: artifacts}
            - {name: MLFLOW_AUTH_CONFIG_PATH, value: /etc/mlflow/basic_auth.ini}
            - name: MLFLOW_AUTH_ADMIN_USERNAME
              valueFrom:
                secretKeyRef: {name: mlflow-login, key: username}
            - name: MLFLOW_AUTH_ADMIN_PASSWORD
              valueFrom:
                secretKeyRef: {name: mlflow-login, key: password}
            - name: MLFLOW_FLASK_SERVER_SECRET_KEY
              valueFrom:
                secretKeyRef: {name: mlflow-login, key: session-key}
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          envFrom:
            - secretRef: {name: hot-credentials, optional: true}
          volumeMounts:
            - {name: login, mountPath: /etc/mlflow, readOnly: true}
          ports:
            - {name: http, containerPort: 5000}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          startupProbe:
            httpGet: &health {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe: {httpGet: *health, timeoutSeconds: 10, failureThreshold: 6}
          # /health still succeeds when the database is down, or the Service's name or the login
          # is refused. An httpGet probe cannot read the login from a Secret.
          readinessProbe:
            exec:
              command:
                - python
                - -c
                - |
                  import base64, http.client, os, sys
                  login = ":".join(os.environ[f"MLFLOW_AUTH_ADMIN_{key}"] for key in ("USERNAME", "PASSWORD"))
                  if not login.isascii():  # MLflow would take it for runs, and refuse it for artifacts.
                      sys.exit("the login in the Secret mlflow-login must be ASCII")
                  headers = {"Host": "mlflow:5000", "Authorization": b"Basic " + base64.b64encode(login.encode())}
                  server = http.client.HTTPConnection("127.0.0.1", int(os.environ["MLFLOW_PORT"]))
                  server.request("GET", "/api/2.0/mlflow/experiments/get?experiment_id=0", headers=headers)
                  if (status := server.getresponse().status) != 200:
                      sys.exit(f"MLflow answers {status} to the login in the Secret mlflow-login")
            timeoutSeconds: 10
      volumes:
        - name: login
          configMap: {name: mlflow-login}
---
apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector: {app.kubernetes.io/name: mlflow}
  ports:
    - {name: http, port: 5000, targetPort: http}
---
# The login travels over plain HTTP, so only the server's own namespace may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mlflow
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: mlflow}
  ingress:
    - from:
        - podSelector: {}
