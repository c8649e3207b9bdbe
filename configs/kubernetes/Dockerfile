# From the repository's root:  docker build -f configs/kubernetes/Dockerfile -t warmkv .
# This file has never been built.

FROM python:3.12-slim

# KubeRay's probes use wget, and Triton compiles its launchers with gcc.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
# PyPI's torch brings the CUDA libraries. The driver comes from the node.
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src && rm -rf /src
