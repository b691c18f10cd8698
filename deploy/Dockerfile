# One image for all three roles: `docker build -f deploy/Dockerfile -t intarsia .`
ARG BASE=python:3.11-slim-trixie

FROM ${BASE} AS system
ARG SYSTEM_PACKAGES=""
# The fonts stand in for those that a PDF does not embed.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends fonts-dejavu-core fonts-noto-cjk ${SYSTEM_PACKAGES} \
    && rm -rf /var/lib/apt/lists/*

# What installs the packages is only mounted, so that the image does not hold it.
FROM system AS installer
WORKDIR /install
COPY constraints.txt ./
RUN python3 -m venv tools && tools/bin/pip install --constraint constraints.txt uv
COPY pyproject.toml deploy/left_out.py ./

FROM installer AS wheel
COPY . /source
RUN tools/bin/uv build /source --wheel --build-constraint constraints.txt --out-dir /wheel

FROM system
RUN useradd --uid 10001 --user-group --create-home --home-dir /models intarsia
# `torch`, `openvino` or both, which the CPU kernels do not need.
ARG PARTS=""
# uv's name for a build on PyTorch's own index: cpu, cu130 or xpu. If empty, it comes with the other packages.
ARG TORCH_BACKEND=cpu
ARG EXTRAS=tracing
# Dependencies have a layer of their own, which a change to the source neither builds nor pushes again.
RUN --mount=from=installer,source=/install,target=/install --mount=type=cache,target=/root/.cache/uv \
    --mount=type=tmpfs,target=/tmp \
    cd /install && python3 left_out.py "$PARTS" >/tmp/left-out.txt \
    && python3 -m venv --without-pip /opt/intarsia \
    && tools/bin/uv pip install --python /opt/intarsia --link-mode copy -r pyproject.toml --extra "$EXTRAS" \
        --constraint constraints.txt --build-constraint constraints.txt --excludes /tmp/left-out.txt \
        ${TORCH_BACKEND:+--torch-backend "$TORCH_BACKEND"} \
    && mv /tmp/left-out.txt /opt/intarsia/
# A read-only container would compile its imports at every start, and Python's own image has compiled none.
# Some packages hold files for other versions of Python, which do not compile.
RUN python3 -m compileall -qq -j0 -x '/tests?/' /opt/intarsia \
        "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" || true
RUN --mount=from=installer,source=/install,target=/install --mount=from=wheel,source=/wheel,target=/wheel \
    /install/tools/bin/uv pip install --python /opt/intarsia --no-cache --no-deps /wheel/*.whl \
    && python3 -m compileall -q /opt/intarsia/lib/python*/site-packages/intarsia*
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
