from typing import Literal

from pydantic import BaseModel, Field


class HardwareSettings(BaseModel):
    """Hardware"""

    device: str = Field(
        default="auto",
        pattern=r"^(auto|cpu|(cuda|xpu|kunlun)(:\d+)?)$",
        description="auto, cpu, cuda, xpu or kunlun; `cuda:1` picks one of several.",
    )
    backend: Literal["auto", "native", "openvino", "torch", "vllm"] = Field(
        default="auto", description="What runs the decoder. vllm is the server at --engine-url."
    )
    engine_url: str | None = Field(
        default=None,
        pattern=r"^https?://[^\s/@?#]+(/[^\s?#]*)?$",
        description="The vLLM server that --backend vllm uses, such as http://127.0.0.1:8001.",
    )
    engine_api_key: str | None = Field(
        default=None, repr=False, description="The --api-key of the server at --engine-url."
    )
    encoder: Literal["auto", "native", "tensorrt", "openvino", "torch"] = Field(
        default="auto", description="What runs the vision tower."
    )
    precision: Literal["auto", "fp32", "fp16", "bf16", "int8", "int6", "int4"] = Field(
        default="auto",
        description="The type of the weights. On a CPU, auto is int8, int6 for a large model, or int4 if "
        "memory is short. Elsewhere it is 16-bit.",
    )
    kv_cache_mb: int | None = Field(
        default=None,
        gt=0,
        description="MiB for a worker's KV pool. Default: sized from the model and the free memory.",
    )
    threads: int | None = Field(
        default=None, gt=0, description="Compute threads of one process. Default: the cores allowed."
    )
    kv_precision: Literal["auto", "u8", "f16", "f32"] = Field(
        default="auto", description="The type of the KV pool on the native back end (u8, f16) or OpenVINO's."
    )
    openvino_device: str = Field(
        default="CPU", pattern=r"^(CPU|GPU(\.\d+)?)$", description="Where OpenVINO runs: CPU, GPU or GPU.1."
    )
    graphs: bool = Field(default=True, description="Replay decode steps as graphs where the device has them.")
    encoder_reserve: float | None = Field(
        default=None,
        ge=0,
        lt=1,
        description="Share of a device that the KV pool leaves free. "
        "Default: 0.01 with --encoder tensorrt, else 0.04.",
    )
