# The settings of MLflow's login. Its first account comes from the Secret `mlflow-login`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: mlflow-login
data:
  basic_auth.ini: |
    [mlflow]
    # Accounts are kept beside the runs, so that they outlive the pod.
    database_uri = postgresql+psycopg:///mlflow
    default_permission = NO_PERMISSIONS
    # Otherwise every request hashes its password again.
    auth_cache_ttl_seconds = 60
