# A template as a team would write it, with values that YAML's versions read differently.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: chemistry-
  namespace: chemistry
  labels:
    kueue.x-k8s.io/queue-name: a100
    since: "2026-01-31"
  annotations:
    owner: Équipe de chimie
spec:
  entrypoint: python old.py
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      template:
        spec:
          containers:
            - &ray
              name: ray
              image: registry.example/chemistry/hot:7
              env:
                - {name: NCCL_DEBUG, value: "no"}
                - {name: ACCOUNT, value: "007"}
    workerGroupSpecs:
      - groupName: a100
        replicas: 1
        template:
          spec:
            tolerations:
              - {key: team, operator: Equal, value: chemistry}
            containers:
              - <<: *ray
                resources:
                  requests: {cpu: 7500m, memory: 0.125Ti, nvidia.com/gpu: "4"}
                  limits: {cpu: 16, memory: 200G, nvidia.com/gpu: "4"}
              - name: logs
                image: registry.example/logs:1
