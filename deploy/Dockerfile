# One image for all three roles: `docker build -f deploy/Dockerfile -t intarsia .`
ARG BASE=python:3.11-slim-trixie

FROM ${BASE} AS system
ARG SYSTEM_PACKAGES=""
# The fonts stand in for those that a PDF does not embed.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends fonts-dejavu-core fonts-noto-cjk ${SYSTEM_PACKAGES} \
    && rm -rf /var/lib/apt/lists/*

FROM system AS build
# uv's name for a build on PyTorch's own index: cpu, cu130 or xpu. If empty, it comes with the other packages.
ARG TORCH_BACKEND=cpu
ARG EXTRAS=tracing
WORKDIR /source
COPY constraints.txt ./
RUN python3 -m venv --without-pip /opt/intarsia && python3 -m venv /opt/uv && /opt/uv/bin/pip install -c constraints.txt uv
ENV PATH=${PATH}:/opt/uv/bin VIRTUAL_ENV=/opt/intarsia
ENV UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy UV_CONSTRAINT=constraints.txt UV_BUILD_CONSTRAINT=constraints.txt
# Dependencies first, so that a change to the source does not install them again.
COPY pyproject.toml ./
RUN --mount=type=cache,target=/root/.cache/uv \
    uv pip install -r pyproject.toml --extra "${EXTRAS}" ${TORCH_BACKEND:+--torch-backend "$TORCH_BACKEND"}
COPY . .
RUN --mount=type=cache,target=/root/.cache/uv uv pip install --no-deps .

FROM system
RUN useradd --uid 10001 --user-group --create-home --home-dir /models intarsia
COPY --from=build /opt/intarsia /opt/intarsia
ENV PATH=/opt/intarsia/bin:${PATH}
# GKE mounts NVIDIA's driver here, and does not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Downloads, built files and compilers' caches all go under the home folder.
ENV HOME=/models
ENV INTARSIA_HOST=0.0.0.0 INTARSIA_HEALTH_FILE=/tmp/intarsia-health INTARSIA_LOG_FORMAT=json
# A bar is no line of JSON.
ENV HF_HUB_DISABLE_PROGRESS_BARS=1
USER 10001:10001
WORKDIR /models
EXPOSE 8000 50051
ENTRYPOINT ["intarsia"]
CMD ["--help"]
