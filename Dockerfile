#   docker build --target gateway --tag chiasm-gateway:0.1.0 .
#   docker build --target cpu --tag chiasm-cpu:0.1.0 .
#   docker build --target gpu --tag chiasm:0.1.0 .
# --build-arg CUDA=12 is for V100s, and for drivers older than 580.

# Any Debian with Python 3.12, its headers and pip on the PATH. docker/make-base makes one.
ARG BASE=docker.io/library/python:3.12-slim-trixie
# PyPI has only torch's CUDA 13 build. The CPU and CUDA 12 builds come from here, or from a mirror.
ARG TORCH_INDEX=https://download.pytorch.org/whl

FROM ${BASE} AS wheel
WORKDIR /source
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

FROM ${BASE} AS base
# tini passes signals on and reaps orphans, which a process with id 1 must do.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp chiasm \
    && install --directory --owner 10001 --group 10001 /cache
# Python's images ship no bytecode, and on a read-only root every process would compile it anew.
RUN python -m compileall -q -x 'site-packages|/tests?/' \
    "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
# Nothing is written outside /tmp and /cache. USER names a user id that /etc/passwd lacks.
ENV HOME=/tmp \
    USER=chiasm \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton
WORKDIR /tmp
ENTRYPOINT ["tini", "--"]

FROM base AS gateway
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel \
    --mount=type=bind,target=/source \
    /source/docker/install gateway /wheel/*.whl
USER 10001:10001
EXPOSE 23333 23334
CMD ["chiasm-gateway", "--help"]

# The encoder renders PDFs, which need not embed their fonts.
FROM base AS fonts
RUN apt-get update \
    && apt-get install --yes --no-install-recommends fonts-liberation fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/*

FROM fonts AS cpu
ARG TORCH_INDEX
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel \
    --mount=type=bind,target=/source \
    /source/docker/install cpu /wheel/*.whl
USER 10001:10001
EXPOSE 23333 23334 23335 23336
CMD ["chiasm", "--help"]

FROM fonts AS gpu
# Triton compiles C at run time, against the base image's Python headers. NCCL loads libibverbs to
# use InfiniBand. CUDA's own libraries come with torch, and the driver's from the host.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
ARG CUDA=13
ARG TORCH_INDEX
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel \
    --mount=type=bind,target=/source \
    /source/docker/install "cuda${CUDA}" /wheel/*.whl
# The second is where GKE mounts the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
EXPOSE 23333 23334 23335 23336
CMD ["chiasm", "--help"]
