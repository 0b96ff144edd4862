# Two targets, `cpu` and `cuda`. docs/install.md describes them and the build arguments.

# Both are Debian or Ubuntu with Python 3.11 or later, and the base's glibc is at least as new.
ARG RUST_IMAGE=rust:1.95-slim-bookworm
ARG BASE_IMAGE=debian:bookworm-slim


FROM ${RUST_IMAGE} AS tools
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY requirements.txt /
RUN python3 -m venv /opt/tools \
    && /opt/tools/bin/pip install --no-cache-dir --constraint /requirements.txt \
        build grpcio-tools setuptools setuptools-rust uv


FROM tools AS build
ENV CARGO_HOME=/root/.cargo CARGO_TARGET_DIR=/target
WORKDIR /source
COPY . .
# /info reports these two.
ARG DOCKER_LABEL
ARG GIT_SHA
# Cargo goes by timestamps, and the cache may have been filled from a newer checkout.
RUN --mount=type=cache,id=shardline-crates,target=/root/.cargo/registry \
    --mount=type=cache,id=shardline-target,target=/target,sharing=locked \
    find . -type f -exec touch {} + \
    && /opt/tools/bin/python -m build --wheel --no-isolation --outdir /dist


FROM ${BASE_IMAGE} AS runtime
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl python3 \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --mode 1777 /data
COPY --from=tools /opt/tools/bin/uv /usr/local/bin/
COPY pyproject.toml requirements.txt /opt/shardline/
ENV VIRTUAL_ENV=/opt/shardline/venv \
    UV_CACHE_DIR=/var/cache/uv \
    UV_COMPILE_BYTECODE=1 \
    UV_CONSTRAINT=/opt/shardline/requirements.txt \
    UV_LINK_MODE=copy
RUN uv venv --python /usr/bin/python3 "$VIRTUAL_ENV"
# Any user id may run the image, with or without a name and a home.
ENV PATH=$VIRTUAL_ENV/bin:$PATH \
    HF_HOME=/data \
    HOME=/tmp \
    HOSTNAME=0.0.0.0 \
    PORT=80
EXPOSE 80
# Of several nodes, only the first serves HTTP.
HEALTHCHECK --start-period=30m --interval=10s --timeout=10s \
    CMD ["sh", "-c", "[ ${NODE_RANK:-0} != 0 ] || curl -fsS --noproxy '*' 127.0.0.1:$PORT/health"]
ENTRYPOINT ["text-generation-launcher"]


FROM runtime AS cuda
# torch brings CUDA's libraries, and the container runtime the driver. Triton compiles its launchers
# as it runs, against Python's headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3-dev \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=type=cache,id=shardline-uv,target=/var/cache/uv \
    uv pip install --requirements /opt/shardline/pyproject.toml
# flash-attn, exllamav2 or both, with a comma. The script has defaults for the other two arguments.
ARG EXTRAS=
ARG MAX_JOBS
ARG TORCH_CUDA_ARCH_LIST
RUN --mount=type=bind,source=deploy/install-extras,target=/opt/shardline/install-extras \
    if [ -n "$EXTRAS" ]; then \
        uv pip install --no-cache pip \
        && PIP_CONSTRAINT=$UV_CONSTRAINT PIP_NO_CACHE_DIR=1 \
            /opt/shardline/install-extras python "$EXTRAS"; \
    fi
RUN --mount=type=bind,from=build,source=/dist,target=/dist uv pip install --no-cache --no-deps /dist/*.whl
# Some clusters mount the driver in that folder.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_VISIBLE_DEVICES=all
# Compiled kernels outlive the container.
ENV TRITON_CACHE_DIR=/data/triton


FROM runtime AS cpu
# `cpu` is PyTorch's own build without CUDA. Empty takes torch from the default index, whose build
# cannot be imported without CUDA's libraries.
ARG TORCH_BACKEND=cpu
RUN --mount=type=cache,id=shardline-uv,target=/var/cache/uv \
    echo triton >/opt/shardline/excluded.txt \
    && uv pip install --requirements /opt/shardline/pyproject.toml \
        --excludes /opt/shardline/excluded.txt ${TORCH_BACKEND:+"--torch-backend=$TORCH_BACKEND"}
RUN --mount=type=bind,from=build,source=/dist,target=/dist uv pip install --no-cache --no-deps /dist/*.whl
