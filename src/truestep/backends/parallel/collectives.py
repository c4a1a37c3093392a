"""What the ranks do together, over NCCL or gloo. All of it can be captured in a CUDA graph."""

from collections.abc import Callable
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.nn import functional

from truestep.backends.parallel.messages import Select

# Ranks may be minutes apart while kernels compile. A dead one is noticed without this.
TIMEOUT = timedelta(minutes=10)
# The second is its name in earlier versions of PyTorch.
_all_gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor


class Collectives:
    def __init__(
        self, rank: int, ranks: int, meeting_place: str, device: torch.device, in_order: bool
    ) -> None:
        """`in_order` adds rank by rank. Otherwise the order, and so the rounding, varies with the size."""
        self._rank, self._ranks, self._device, self._in_order = rank, ranks, device, in_order
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)  # or every rank may take memory on the first GPU
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=distributed.FileStore(meeting_place, ranks),  # type: ignore[attr-defined]
            rank=rank,
            world_size=ranks,
            timeout=TIMEOUT,
            device_id=device if on_gpu else None,
        )

    def sum(self, x: Tensor) -> Tensor:
        """It may reuse x."""
        if not self._in_order:
            distributed.all_reduce(x := x.contiguous())
            return x
        first, *others = self._gather(x)
        total: Tensor = first.float()
        for other in others:
            total += other
        return total.to(x.dtype)

    def selector(self, select: Select) -> Callable[[Tensor], Tensor]:
        columns, width = torch.tensor(select.columns, device=self._device), select.gather_width

        def pick(x: Tensor) -> Tensor:
            if width is not None:
                padded = x if x.shape[1] == width else functional.pad(x, (0, width - x.shape[1]))
                x = self._gather(padded).transpose(0, 1).flatten(1)
            return x.index_select(1, columns)

        return pick

    def self_test(self) -> None:
        """Small and large messages take different paths. This also allocates their buffers, before sizing."""
        every = torch.arange(1, self._ranks + 1, dtype=torch.float32, device=self._device)
        for size in (1, 1 << 18):
            x = every[self._rank].repeat(1, size)
            gathered = (self._gather(x) == every[:, None, None]).all()
            if not (gathered and (self.sum(x) == every.sum()).all()):
                raise RuntimeError(f"a collective of {size} numbers gave a wrong result")

    def _gather(self, x: Tensor) -> Tensor:
        """[ranks, rows, columns]."""
        gathered = x.new_empty((self._ranks * len(x), x.shape[1]))
        _all_gather(gathered, x.contiguous())
        return gathered.view(self._ranks, *x.shape)
