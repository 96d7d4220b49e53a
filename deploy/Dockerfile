# From the root of the checkout:
#
#   ray_version=$(python -c 'import ray; print(ray.__version__)')
#   docker build -f deploy/Dockerfile --build-arg RAY_VERSION=$ray_version -t clserve:cpu .
#   docker build -f deploy/Dockerfile --build-arg RAY_VERSION=$ray_version -t clserve:nvidia --target nvidia .
FROM python:3.12-slim-bookworm AS wheel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY clserve clserve
RUN pip wheel --no-deps --wheel-dir /wheels .

FROM python:3.12-slim-bookworm AS base
# PoCL links each kernel with ld, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends binutils wget \
    && rm -rf /var/lib/apt/lists/*
# A driver needs its cluster's exact version, so pass your own. rayjob.yaml repeats it.
ARG RAY_VERSION=2.61.0
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir /wheels/clserve-*.whl "ray[default]==${RAY_VERSION}"
# Without ray_bootstrap_config.yaml, Ray probes cloud metadata addresses. Without the URL, it sends one usage report.
RUN useradd --create-home --uid 1000 clserve \
    && echo '{}' > /home/clserve/ray_bootstrap_config.yaml
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
WORKDIR /home/clserve
CMD ["clserve", "doctor"]

FROM base AS nvidia
# NVIDIA's container toolkit mounts the host's driver, but not the ICD file that registers it with OpenCL.
RUN mkdir -p /etc/OpenCL/vendors \
    && echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Where some Kubernetes hosts mount the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000

# The last stage is the default target.
FROM base AS cpu
USER 1000
