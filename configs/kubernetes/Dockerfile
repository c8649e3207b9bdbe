# From the repository's root:  docker build -f configs/kubernetes/Dockerfile -t warmkv .
# This file has never been built.

FROM python:3.12-slim

# KubeRay's probes use wget, and Triton compiles its launchers with gcc.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

# The driver comes from the node. GKE mounts it here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin

COPY . /src
# PyPI's torch brings the libraries of CUDA 13.0, which need driver 580 or newer.
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src && rm -rf /src
