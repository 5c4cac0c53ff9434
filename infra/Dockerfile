# One image for the Prefect server, its worker and every Ray node, so that their versions agree.
# From the repository's root: docker build --file infra/Dockerfile --tag pfm .
FROM python:3.12-slim

# torch.compile needs g++, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /src/
COPY pfm_core /src/pfm_core
COPY flows /src/flows
COPY tokenizers /src/tokenizers
# On Linux, torch's wheel brings CUDA. KubeRay needs the dashboard agent of `ray[default]`.
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[fp8,s3]' 'ray[default]' \
    && rm -rf /src \
    && useradd --create-home --uid 1000 pfm \
    && install --directory --owner pfm /workspace

# Ray refuses to start without RAY_AUTH_TOKEN.
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_SERVER_UI_STATIC_DIRECTORY=/tmp/prefect-ui \
    DO_NOT_TRACK=1
USER 1000
WORKDIR /home/pfm
CMD ["pfm", "--help"]
