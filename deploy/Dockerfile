# kvferry for NVIDIA GPUs and for CPUs. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t kvferry:0.2.0 .
#
# torch's wheels bring CUDA and Triton with them. For a smaller image without either, set
# TORCH_INDEX to the index of PyTorch's CPU builds.
ARG BASE=python:3.12-slim
FROM ${BASE}

# Triton compiles a launcher for each kernel as it runs.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

ARG TORCH=torch==2.13.0
ARG TORCH_INDEX=
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$TORCH"

RUN --mount=target=/source,rw pip install --no-cache-dir /source

# GKE mounts the driver in /usr/local/nvidia, and leaves it to the image to look there.
ENV PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+${LD_LIBRARY_PATH}:}/usr/local/nvidia/lib64
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --user-group --create-home --home-dir /srv/home kvferry
USER 10001
WORKDIR /srv/home
ENTRYPOINT ["kvferry"]
