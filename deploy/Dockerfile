# From the repository's root:  docker build -f deploy/Dockerfile -t raypar:0.1.0 .
# Torch's wheel brings CUDA 13 and NCCL, so the host needs only a driver and the NVIDIA container toolkit.
FROM python:3.11-slim

# KubeRay's probes call wget, and torch.compile calls a compiler.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/raypar
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY raypar raypar
RUN pip install --no-cache-dir --constraint constraints.txt ".[serve,s3,cuda13]"
COPY deploy/jobs jobs

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
CMD ["raypar", "doctor"]
