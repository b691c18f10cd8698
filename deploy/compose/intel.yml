# export RENDER_GROUP=$(stat -c %g /dev/dri/renderD128)
# docker compose -f docker-compose.yml -f deploy/compose/intel.yml up
x-intel: &intel
  build:
    args:
      PARTS: openvino
      BASE: ubuntu:24.04  # Debian 13 has no OpenCL driver for Intel's GPUs
      SYSTEM_PACKAGES: ca-certificates python3-venv intel-opencl-icd ocl-icd-libopencl1
  environment:
    INTARSIA_BACKEND: openvino
    INTARSIA_ENCODER: openvino
    INTARSIA_OPENVINO_DEVICE: GPU
  devices: ["/dev/dri:/dev/dri"]
  group_add: ["${RENDER_GROUP:?set it to the group id of /dev/dri/renderD128}"]

services:
  vision: {<<: *intel, image: intarsia-vision:intel}
  worker: {<<: *intel, image: intarsia-worker:intel}
