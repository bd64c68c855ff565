# docker build --target cpu|cuda|tpu -t meshwright .
# JAX's wheels bring CUDA and libtpu with them, so the host needs only its driver.
FROM python:3.12-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore \
    HF_HOME=/cache/huggingface MESHWRIGHT_CACHE=/cache/meshwright
RUN useradd --create-home --uid 1000 meshwright && install -d -o meshwright /cache
WORKDIR /opt/meshwright
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY src src
EXPOSE 8000
ENTRYPOINT ["meshwright"]
CMD ["--help"]

FROM base AS cuda
ENV JAX_PLATFORMS=cuda,cpu NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN pip install --no-cache-dir -c requirements.lock ".[serve,video,eval,gcs,s3,cuda]"
USER 1000
WORKDIR /home/meshwright

# Stays root, as a TPU's device files belong to root.
FROM base AS tpu
ENV JAX_PLATFORMS=tpu,cpu
RUN pip install --no-cache-dir -c requirements.lock ".[serve,video,eval,gcs,s3,tpu]"
WORKDIR /home/meshwright

FROM base AS cpu
ENV JAX_PLATFORMS=cpu
# The CPU kernels are compiled at first use, for the processor that the container runs on.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir -c requirements.lock ".[serve,video,eval,gcs,s3]"
USER 1000
WORKDIR /home/meshwright
