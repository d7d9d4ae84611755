# `hot manifest` applies patch.yaml without Kustomize, so all of this overlay belongs there.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - path: patch.yaml
    target: {kind: RayJob}
