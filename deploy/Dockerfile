# One image for `ray-persona`, for a Serve config, and for the nodes of a Ray cluster. From the repository's root:
#   docker build -f deploy/Dockerfile -t ray-persona:0.1.0 .
#   docker build -f deploy/Dockerfile -t ray-persona:0.1.0-cuda --build-arg TORCH=cu130 .
#   docker run -p 8000:8000 --shm-size 2g -e RAY_PERSONA_API_KEY ray-persona:0.1.0
FROM python:3.14-slim AS build

# cpu, or a CUDA version. torch's wheels include the CUDA libraries, and the host provides the driver.
ARG TORCH=cpu
ENV PATH=/opt/venv/bin:$PATH HF_HOME=/opt/huggingface
WORKDIR /source
COPY pyproject.toml README.md constraints.txt ./
COPY ray_persona ray_persona
# hadolint ignore=DL3013
RUN pip install --no-cache-dir uv \
    && python -m venv /opt/venv \
    && uv pip install --no-cache --compile-bytecode --python /opt/venv/bin/python \
        --torch-backend "$TORCH" --constraints constraints.txt .
# The mbti starter's encoder, so that a replica starts without network access.
RUN mkdir "$HF_HOME" \
    && python -c "from ray_persona.models.transformer.files import fetch_encoder; fetch_encoder('mbti')" \
    && chmod -R a+rX "$HF_HOME"

FROM python:3.14-slim

# KubeRay's probes call wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray
COPY --from=build /opt/venv /opt/venv
COPY --from=build --chown=1000:1000 /opt/huggingface /opt/huggingface
ENV PATH=/opt/venv/bin:$PATH \
    HF_HOME=/opt/huggingface \
    RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000
WORKDIR /home/ray
EXPOSE 8000
HEALTHCHECK --start-period=2m CMD ["wget", "-q", "-O", "/dev/null", "http://127.0.0.1:8000/healthz"]
CMD ["ray-persona", "serve", "--host", "0.0.0.0"]
