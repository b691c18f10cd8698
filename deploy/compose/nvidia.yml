# docker compose -f docker-compose.yml -f deploy/compose/nvidia.yml up
x-nvidia: &nvidia
  build:
    args:
      PARTS: torch
      TORCH_BACKEND: cu130
      EXTRAS: tracing,tensorrt
      SYSTEM_PACKAGES: gcc libc6-dev  # Triton compiles its launchers
  environment:
    INTARSIA_DEVICE: cuda  # a missing GPU is then an error, and not a slow start on the CPU
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, device_ids: ["${GPU:-0}"], capabilities: [gpu]}]

services:
  vision: {<<: *nvidia, image: intarsia-vision:nvidia}
  worker: {<<: *nvidia, image: intarsia-worker:nvidia}
