"""Moving a checkpoint's tensors into a back end, as a model asks for them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import accumulate, chain, groupby
from typing import Any, TypeVar

import numpy as np
import xxhash
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from truestep.backends.formats import BlockFormat, QuantizedRows, concatenate, widen
from truestep.backends.protocol import Backend, Matrix, Vector
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.naming import Selection, is_head
from truestep.checkpoints.quantization import stacked
from truestep.checkpoints.tensors import QuantizedTensor, Scheme, StoredTensor
from truestep.checkpoints.weight_cache import WeightCache
from truestep.errors import CheckpointError
from truestep.scores import Floats, Ints

Group = TypeVar("Group", bound=NDArray[Any] | QuantizedRows)


@dataclass(frozen=True, kw_only=True, eq=False)
class Site:
    """Where one of the checkpoint's modules went, for adapters."""

    matrix: str
    outputs: range  # the module's part of the matrix
    matrix_outputs: int
    inputs: int
    stored: StoredTensor
    spellings: tuple[str, ...]  # the module's name under each naming that an adapter may use
    in_tower: bool
    picks: Ints | None = None  # the module's output behind each of `outputs`, unless they are in order
    is_embedding: bool = False
    is_expert: bool = False
    # In the tensor of all the experts, its rows alternate with those of another module.
    interleaved: bool = False


class Weights:
    """Checks each tensor against the shape that the model expects, and that none is left over.

    `progress` is called with counts of bytes, which add up to the loaded size of the selected tensors.
    `require_finite` refuses a tensor with NaN or Inf as it is read.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        progress: Callable[[int], None] | None = None,
        require_finite: bool = False,
        cache: WeightCache | None = None,
    ) -> None:
        self.sites: dict[str, Site] = {}
        self.config_file = checkpoint.config_file
        self._checkpoint = checkpoint
        self._backend = backend
        self._progress = progress or (lambda count: None)
        self._require_finite = require_finite
        self._cache = cache
        self._selection = Selection()
        self._tensors = checkpoint.tensors
        self._unused = dict(self._tensors)
        checkpoint.start_hashing()

    def select(self, selection: Selection) -> None:
        """Before anything is loaded. Tensors left out are still checked, but give empty handles."""
        self._selection, self._tensors = selection, self._checkpoint.tensors_to_load(selection.naming)
        self._unused = {name: x for name, x in self._tensors.items() if selection.head or not is_head(name)}

    def matrix(
        self, modules: Mapping[str, int], *row_shape: int, picks: Mapping[str, Ints] | None = None
    ) -> Matrix:
        """The weights of these modules, each with the given number of outputs, stacked into one matrix.

        A module in `picks` gives the outputs listed there, in that order.
        """
        naming, picks = self._selection.naming, picks or {}
        first, *others = modules
        name = "+".join([first, *(module.rpartition(".")[2] for module in others)])
        counts = [len(picks[module]) if module in picks else count for module, count in modules.items()]
        tensors = stacked([self._take(f"{module}.weight", n, *row_shape) for module, n in modules.items()])
        for module, tensor, count, stop in zip(modules, tensors, counts, accumulate(counts), strict=True):
            self.sites[module] = Site(
                matrix=name,
                outputs=range(stop - count, stop),
                matrix_outputs=sum(counts),
                inputs=math.prod(row_shape),
                stored=tensor,
                spellings=naming.spellings(module),
                in_tower=naming.in_tower(module),
                picks=picks.get(module),
            )
        if not self._selection.includes(first):
            return Matrix(None)
        runs = [list(run) for _, run in groupby((self.sites[module] for module in modules), _scheme)]
        if len(runs) == 1:
            return self._copy_in(name, runs[0])
        pieces = [self._copy_in(f"{name}[{index}]", run) for index, run in enumerate(runs)]
        return self._backend.stack(name, pieces)

    def experts(self, each: Sequence[Mapping[str, int]], inputs: int) -> list[Matrix]:
        """One matrix of every expert of a mixture, from each one's modules."""
        matrices = [self.matrix(modules, inputs) for modules in each]
        interleaved = self._selection.naming.interleaved_experts and len(each[0]) > 1
        for module in chain.from_iterable(each):
            self.sites[module] = replace(self.sites[module], is_expert=True, interleaved=interleaved)
        if self._selection.includes(next(iter(each[0]))):
            self._backend.keep_together(matrices)
        return matrices

    def vector(self, tensors: Mapping[str, int | tuple[int, ...]], plus: float = 0) -> Vector:
        """These tensors, each of the given length or shape, flattened and end to end."""
        parts = [
            self._take(name, *(shape if isinstance(shape, tuple) else [shape]))
            for name, shape in tensors.items()
        ]
        if not self._selection.includes(next(iter(tensors))):
            return Vector(None)
        return self._backend.vector(self._read(parts).ravel() + np.float32(plus))

    def table(self, module: str, rows: int, width: int) -> Matrix:
        """A matrix whose rows are looked up, which adapters do not change."""
        table = self.matrix({module: rows}, width)
        self.sites[module] = replace(self.sites[module], is_embedding=True)
        return table

    def host_table(self, module: str, rows: int, width: int) -> Floats:
        """A table that the model looks up by itself, outside the back end."""
        table = self._take(f"{module}.weight", rows, width)
        return self._read([table]) if self._selection.includes(module) else np.zeros((0, width), np.float32)

    def host_vector(self, name: str, length: int) -> Floats:
        return self._read([self._take(name, length)])

    def host_array(self, name: str, *shape: int) -> Floats:
        """A tensor that the model works on by itself. It is zeros if its part is not selected."""
        tensor = self._take(name, *shape)
        return self._read([tensor]) if self._selection.includes(name) else np.zeros(shape, np.float32)

    def host_number(self, name: str) -> float:
        """A tensor with no dimensions. It may be infinite."""
        tensor = self._take(name)
        if self._selection.includes(name):
            self._progress(tensor.loaded_bytes)
        return float(tensor.read_array("F32", "F16", "BF16"))

    def report_growth(self, name: str, extra_bytes: Callable[[str, StoredTensor], int]) -> None:
        """Count as progress what a tensor takes beyond its own size, once the model has rebuilt it."""
        if self._selection.includes(name):
            self._progress(extra_bytes(name, self._tensors[name]))

    def computed_vector(self, name: str, values: Floats) -> Vector:
        """One that the model worked out, for the part of it that has this name."""
        return self._backend.vector(values) if self._selection.includes(name) else Vector(None)

    def computed_matrix(self, name: str, values: Floats) -> Matrix:
        """One that the model worked out. It is kept in 16 bits if that loses nothing."""
        narrow = values.astype(bfloat16)
        return self.computed_table(name, narrow if np.array_equal(narrow, values) else values)

    def computed_table(self, name: str, values: Floats) -> Matrix:
        """A table that the model worked out from host tables."""
        if not self._selection.includes(name):
            return Matrix(None)
        return self._backend.matrix(name, (len(values), values.shape[1]), values.dtype, [values])

    def table_and_head(
        self, table: str, head: str, vocab_size: int, width: int, tied: bool
    ) -> tuple[Matrix, Matrix | None]:
        """The embedding table and, if selected, the output matrix: one handle twice, if they are tied."""
        if not self._selection.head:
            return self.table(table, vocab_size, width), None
        stored_table, stored_head = (self._unused.get(f"{module}.weight") for module in (table, head))
        if tied and stored_table and stored_head:
            # Like transformers, believe the tensors over the config when the two differ.
            tied = not self._selection.includes(head) or stored_table.equals(stored_head)
            if tied:
                self._skip(f"{head}.weight")
        if tied:
            kept = head if stored_head and not stored_table else table
            matrices = (self.matrix({kept: vocab_size}, width),) * 2
            site = self.sites[kept]
            for module in (table, head):
                self.sites[module] = replace(site, spellings=self._selection.naming.spellings(module))
        else:
            matrices = self.matrix({table: vocab_size}, width), self.matrix({head: vocab_size}, width)
        self.sites[table] = replace(self.sites[table], is_embedding=True)
        return matrices

    @property
    def has_head(self) -> bool:
        """Whether the model is built with one. Its handle is empty if the decoder is left out."""
        return self._selection.head

    def holds(self, pattern: str) -> bool:
        """Whether any tensor's name matches this shell pattern."""
        return any(fnmatchcase(name, pattern) for name in self._tensors)

    def skip(self, pattern: str) -> None:
        """Leave out tensors that, with this config, have no part in what we compute."""
        for name in [name for name in self._unused if fnmatchcase(name, pattern)]:
            self._skip(name)

    def finish(self) -> None:
        """Refuse a checkpoint that holds more than the model used: it is some other model."""
        self.skip("*rotary_emb.inv_freq")  # old checkpoints saved this buffer, which follows from the config
        for name in [name for name in self._unused if self._is_empty_bias(name)]:
            self._skip(name)
        if self._unused:
            names = [str(tensor) for tensor in self._unused.values()]
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise CheckpointError(f"its config has no use for: {', '.join(names[:5])}{more}")

    def _is_empty_bias(self, name: str) -> bool:
        """AutoGPTQ gives every module that it packs a bias, of zeros if the model has none."""
        site = self.sites.get(name.removesuffix(".bias"))
        if site is None or not site.stored.type_name.startswith("gptq"):
            return False
        return self._unused[name].shape == site.stored.shape[:1] and not self._unused[name].read().any()

    def _copy_in(self, name: str, sites: Sequence[Site]) -> Matrix:
        """Their tensors share a scheme, or none has one."""
        if self._cache is None:
            return self._pack(name, sites)
        picks = [xxhash.xxh3_64_hexdigest(site.picks.tobytes()) for site in sites if site.picks is not None]
        label = " ".join([name, *picks])
        if label in self._cache:
            self._progress(sum(site.stored.loaded_bytes for site in sites))
        return self._cache.matrix(name, label, partial(self._pack, name, sites))

    def _pack(self, name: str, sites: Sequence[Site]) -> Matrix:
        shape = (sum(len(site.outputs) for site in sites), sites[0].inputs)
        if _scheme(sites[0]):
            return self._backend.quantized_matrix(name, shape, chain.from_iterable(map(self._codes, sites)))
        dtypes = {site.stored.dtype for site in sites}
        dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)
        groups = (rows.reshape(-1, shape[1]) for site in sites for rows in self._floats(site, dtype))
        return self._backend.matrix(name, shape, dtype, groups)

    def _codes(self, site: Site) -> Iterable[QuantizedRows]:
        assert isinstance(site.stored, QuantizedTensor)
        groups = self._counted(site.stored, site.stored.quantized_groups())
        return groups if site.picks is None else [concatenate(list(groups))[site.picks]]

    def _floats(self, site: Site, dtype: np.dtype[Any]) -> Iterable[NDArray[Any]]:
        groups = self._stream([site.stored], dtype)
        return groups if site.picks is None else [np.concatenate(list(groups))[site.picks]]

    def _take(self, name: str, *shape: int) -> StoredTensor:
        tensors = self._tensors
        if name not in tensors:
            files = sorted({tensor.file.name for tensor in tensors.values()})
            where = files[0] if len(files) == 1 else f"all {len(files)} shards"
            raise CheckpointError(f"{name} is missing from {where}")
        tensors[name].require_shape(*shape)
        self._unused.pop(name, None)
        return tensors[name]

    def _skip(self, name: str) -> None:
        tensor = self._unused.pop(name)
        if self._selection.includes(name):
            self._progress(tensor.loaded_bytes)

    def _read(self, parts: Sequence[StoredTensor]) -> Floats:
        return np.concatenate(list(self._stream(parts, np.dtype(np.float32))))

    def _stream(self, parts: Sequence[StoredTensor], dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
        for part in parts:
            for rows in self._counted(part, part.row_groups()):
                yield rows.astype(dtype, copy=False)

    def _counted(self, tensor: StoredTensor, groups: Iterable[Group]) -> Iterator[Group]:
        for rows in groups:
            if self._require_finite and not _is_finite(rows):
                raise CheckpointError(f"{tensor} has NaN or Inf")
            self._progress(len(rows) * tensor.loaded_bytes // tensor.shape[0])
            yield rows


def _is_finite(rows: NDArray[Any] | QuantizedRows) -> bool:
    if not isinstance(rows, np.ndarray):
        rows = widen(rows)
        return _is_finite(rows.scales) and (rows.offsets is None or _is_finite(rows.offsets))
    # Inf is the exponent's bits alone. Integers are much faster than np.isfinite on 16-bit floats.
    word = f"u{rows.itemsize}"
    exponent = np.array(np.inf, rows.dtype).view(word)
    return bool((rows.view(word) & exponent).max(initial=0) != exponent)


def _scheme(site: Site) -> Scheme | BlockFormat | None:
    return site.stored.scheme if isinstance(site.stored, QuantizedTensor) else None
