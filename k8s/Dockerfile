# From the repository's root:
#   docker build -f k8s/Dockerfile --build-arg VARIANT=cuda -t IMAGE .
ARG VARIANT=cpu

FROM python:3.11.14-slim-bookworm@sha256:65a93d69fa75478d554f4ad27c85c1e69fa184956261b4301ebaf6dbb0a3543d AS base
ENV PIP_NO_CACHE_DIR=1 \
    PIP_ROOT_USER_ACTION=ignore
# Our CPU kernels and Triton's launchers are compiled on first use, into a cache under HOME.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
COPY constraints.txt /opt/hot/

FROM base AS torch-cpu
RUN pip install --constraint /opt/hot/constraints.txt --no-deps \
    --index-url https://download.pytorch.org/whl/cpu torch

# PyPI's torch brings CUDA, NCCL and Triton. Only the driver comes from the node.
FROM base AS torch-cuda
RUN pip install --constraint /opt/hot/constraints.txt torch
# GKE mounts the driver under /usr/local/nvidia.
ENV TRITON_CACHE_DIR=/home/hot/.cache/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM torch-${VARIANT}
RUN --mount=type=bind,target=/source \
    pip install --constraint /opt/hot/constraints.txt '/source[server]'
RUN useradd --uid 1000 --create-home hot
# A number, so that Kubernetes can tell that it is not root.
USER 1000
WORKDIR /home/hot
ENV HOME=/home/hot \
    PYTHONUNBUFFERED=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI=""
CMD ["hot", "--help"]
