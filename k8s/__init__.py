"""The image and the Kubernetes manifests. `hot manifest` takes its default templates from here."""
