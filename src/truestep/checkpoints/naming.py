"""What a family calls its modules."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from truestep.checkpoints.tensors import QuantizedTensor, StoredTensor, transposed
from truestep.errors import CheckpointError

HEAD = "lm_head"
# transformers 5 can save all of a layer's experts as two tensors. These are each expert's modules in them.
FUSED_EXPERTS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}


@dataclass(frozen=True)
class Naming:
    """Models ask for modules by their names in transformers 5. Files and adapters may use other ones."""

    base: str = ""  # the prefix that is absent when the model was saved without its head
    tower: tuple[str, ...] = ()  # the prefixes of the vision tower and its connector
    renamed: Mapping[str, str] = field(default_factory=dict)  # prefix now -> former prefix; first match wins
    replaced: Mapping[str, str] = field(default_factory=dict)  # text in a tensor's name -> that text now
    table: str | tuple[str, ...] = "embed_tokens"
    # Shell patterns, which a name matches with or without `base`.
    ignored: tuple[str, ...] = ()  # tensors that have no part in what we compute
    exact: tuple[str, ...] = ()  # modules that --quantization leaves alone
    transposed: tuple[str, ...] = ()  # tensors that are stored as [inputs, outputs]
    interleaved_experts: bool = False  # the outputs of `gate_up_proj` are a gate and an up in turn

    def current(self, name: str) -> str:
        for former, now in self.replaced.items():
            name = name.replace(former, now)
        if not name.startswith(tuple(self.renamed)):
            for now, former in self.renamed.items():
                if name.startswith(former):
                    return now + name.removeprefix(former)
        return name if name.startswith(self.base) or is_head(name) else self.base + name

    def spellings(self, module: str) -> tuple[str, ...]:
        """Its name now and in earlier versions of transformers, in a model with a head and in one without."""
        formers = (
            old + module.removeprefix(now) for now, old in self.renamed.items() if module.startswith(now)
        )
        # The last is for the versions between, whose prefixes were already as they are now.
        names = (module, self._former_text(next(formers, module)), self._former_text(module))
        return *names, *(name.removeprefix(self.base) for name in names)

    def _former_text(self, module: str) -> str:
        former = f"{module}."
        for old, now in self.replaced.items():
            former = former.replace(now, old)
        return former.removesuffix(".")

    def in_tower(self, name: str) -> bool:
        return self.current(name).startswith(self.tower)

    def matches(self, name: str, patterns: Iterable[str]) -> bool:
        forms = (name, name.removeprefix(self.base))
        return any(fnmatchcase(form, pattern) for pattern in patterns for form in forms)


@dataclass(frozen=True)
class Selection:
    """The parts of a model that one process loads."""

    naming: Naming = field(default_factory=Naming)
    decoder: bool = True
    tower: bool = True
    head: bool = True

    def includes(self, name: str) -> bool:
        if self.naming.in_tower(name):
            return self.tower
        return self.decoder and (self.head or not is_head(name))


def is_head(name: str) -> bool:
    return name.partition(".")[0] == HEAD


def as_modules(tensors: Mapping[str, StoredTensor], naming: Naming) -> Iterator[tuple[str, StoredTensor]]:
    """The tensors as models ask for them: under current names, one `[outputs, inputs]` to a module."""
    renamed = [(naming.current(name), tensor) for name, tensor in tensors.items()]
    shapes = {name: tensor.shape for name, tensor in renamed}
    for name, tensor in renamed:
        parent, _, last = name.rpartition(".")
        if naming.matches(name, naming.ignored):
            continue
        if parent.endswith(".experts") and last in FUSED_EXPERTS:
            # Either way round, the two tensors have the model's width on opposite sides.
            gate_up, down = (shapes.get(f"{parent}.{fused}") for fused in ("gate_up_proj", "down_proj"))
            by_inputs = bool(gate_up and down and gate_up[2:] != down[1:2] and gate_up[1:2] == down[2:])
            yield from _cut_experts(
                parent, FUSED_EXPERTS[last], tensor, by_inputs, naming.interleaved_experts
            )
        elif parent.endswith(".experts") and last.removesuffix("_bias") in FUSED_EXPERTS:
            modules = FUSED_EXPERTS[last.removesuffix("_bias")]
            yield from _cut_biases(parent, modules, tensor, naming.interleaved_experts)
        # GPTQ and AWQ pack every matrix the same way round.
        elif naming.matches(name, naming.transposed) and not isinstance(tensor, QuantizedTensor):
            yield name, transposed(tensor)
        else:
            yield name, tensor


def _cut_experts(
    parent: str, modules: tuple[str, ...], tensor: StoredTensor, by_inputs: bool, interleaved: bool
) -> Iterator[tuple[str, StoredTensor]]:
    """`by_inputs` is for `[experts, inputs, outputs]`."""
    shape = tensor.shape
    if len(shape) != 3 or 0 in shape or shape[2 if by_inputs else 1] % len(modules):
        raise CheckpointError(f"{tensor} has shape {list(shape)}, not [experts, outputs, inputs]")
    for expert in range(shape[0]):
        own = tensor.unstack(expert, by_inputs)
        for module, rows in zip(
            modules, _shares(range(own.shape[0]), len(modules), interleaved), strict=True
        ):
            name = f"{parent}.{expert}.{module}.weight"
            yield name, own.take(rows, f"{name} of {tensor.name}")


def _cut_biases(
    parent: str, modules: tuple[str, ...], tensor: StoredTensor, interleaved: bool
) -> Iterator[tuple[str, StoredTensor]]:
    if len(tensor.shape) != 2 or 0 in tensor.shape or tensor.shape[1] % len(modules):
        raise CheckpointError(f"{tensor} has shape {list(tensor.shape)}, not [experts, outputs]")
    experts, outputs = tensor.shape
    flat = replace(tensor, shape=(experts * outputs,))
    for expert in range(experts):
        own = range(expert * outputs, (expert + 1) * outputs)
        for module, elements in zip(modules, _shares(own, len(modules), interleaved), strict=True):
            name = f"{parent}.{expert}.{module}.bias"
            yield name, flat.take(elements, f"{name} of {tensor.name}")


def _shares(outputs: range, count: int, interleaved: bool) -> list[range]:
    size = len(outputs) // count
    return [
        outputs[index::count] if interleaved else outputs[index * size :][:size] for index in range(count)
    ]
