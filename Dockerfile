# docker build -t seriatim:0.1.0 .                                   for CUDA 13 (driver 580 or later)
# docker build -t seriatim:0.1.0-cuda12 --build-arg CUDA=12 .        for CUDA 12 (driver 525 or later)
ARG CUDA=13

FROM pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime AS cuda13
ENV SERIATIM_EXTRA=nccl

FROM pytorch/pytorch:2.13.0-cuda12.6-cudnn9-runtime AS cuda12
ENV SERIATIM_EXTRA=nccl-cu12

FROM cuda${CUDA}

# Triton builds its launchers when it first runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*

RUN --mount=type=bind,target=/source,readwrite \
    PIP_BREAK_SYSTEM_PACKAGES=1 python -m pip install --no-cache-dir \
    --constraint /source/constraints.txt "/source[${SERIATIM_EXTRA}]"

# Without that file in its home, a Ray head asks cloud metadata services where it runs.
RUN useradd --uid 10001 --create-home seriatim \
    && echo '{}' > /home/seriatim/ray_bootstrap_config.yaml \
    && install --directory --owner seriatim /cache
ENV HOME=/home/seriatim \
    HF_HOME=/cache/huggingface \
    SERIATIM_CACHE_DIR=/cache/seriatim \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/

USER 10001
WORKDIR /home/seriatim
EXPOSE 8000
ENTRYPOINT ["seriatim"]
CMD ["--help"]
