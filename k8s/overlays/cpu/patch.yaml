# Training on small CPU pods, two workers to a pod.
- {op: replace, path: /metadata/name, value: hot-cpu}
- op: add
  path: /spec/entrypoint
  value: hot run quickstart storage=s3://YOUR_BUCKET/hot mlflow.tracking_uri=http://mlflow:5000
