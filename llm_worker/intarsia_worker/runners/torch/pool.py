"""The Torch runner's pool as bytes on the host."""

import torch
from torch import Tensor

from intarsia_worker.runners.pools import Bytes, Pool
from intarsia_worker.runners.torch.model import PagedModel
from intarsia_worker.runners.torch.paging import BLOCK_SIZE


class TorchPool(Pool):
    def __init__(self, model: PagedModel, device_name: str) -> None:
        self.identity = (
            torch.__version__,
            device_name,
            torch.backends.cpu.get_cpu_capability(),
            model.attention,
        )
        self._model = model
        self._sizes = [pages.nbytes for pages in self._pages(0)]
        self.block_bytes, self.state_bytes = sum(self._sizes), model.states[:1].nbytes

    @torch.inference_mode()
    def read_block(self, block: int, out: Bytes) -> None:
        for pages, part in zip(self._pages(block), torch.from_numpy(out).split(self._sizes), strict=True):
            _shaped_like(pages, part).copy_(pages)

    @torch.inference_mode()
    def write_block(self, block: int, data: Bytes) -> None:
        for pages, part in zip(self._pages(block), torch.tensor(data).split(self._sizes), strict=True):
            pages.copy_(_shaped_like(pages, part))

    @torch.inference_mode()
    def read_state(self, slot: int, out: Bytes) -> None:
        torch.from_numpy(out).copy_(self._model.states[slot].view(torch.uint8))

    @torch.inference_mode()
    def write_state(self, slot: int, data: Bytes) -> None:
        self._model.states[slot].view(torch.uint8).copy_(torch.tensor(data))

    def _pages(self, block: int) -> list[Tensor]:
        """[layers, 2, tokens, heads, head size] for each shape of page."""
        return [
            pool[:, :, block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE] for pool in self._model.pools.values()
        ]


def _shaped_like(pages: Tensor, data: Tensor) -> Tensor:
    return data.view(pages.dtype).view(pages.shape)
