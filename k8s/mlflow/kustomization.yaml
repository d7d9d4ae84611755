# An MLflow server at http://mlflow:5000. It needs the Secrets `mlflow` and `mlflow-login`:
# see docs/guides/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - login.yaml
  - postgres.yaml
  - server.yaml
