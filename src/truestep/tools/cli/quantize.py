"""`truestep quantize`."""

import sys
from collections.abc import Callable
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from truestep.config import EngineConfig
from truestep.tools.cli.flags import parameters, values_for
from truestep.tools.cli.serve import prepare_process


def quantize(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A hub name, folder or GGUF file, with 16- or 32-bit weights.")
    ],
    output_dir: Annotated[Path, Option("-o", "--output-dir", metavar="DIR", help="Where the file goes.")],
    calibration_tokens: Annotated[
        int, Option(min=1, help="How much text the model writes to calibrate on.")
    ] = 6144,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
    **flags: Any,
) -> None:
    """Write a 4-bit GGUF file, calibrated on the model's own text."""
    config = EngineConfig(model=model, backend="native", **values_for(EngineConfig, flags))
    prepare_process(config)
    from truestep.tools.quantizer.convert import quantize_model  # numpy reads the environment as it loads

    console = Console(stderr=True)
    with Progress(console=console, disable=not console.is_terminal) as progress:

        def stage(name: str, total: int) -> Callable[[int], None]:
            task, done = progress.add_task(name, total=total), 0

            def advance(count: int) -> None:
                nonlocal done
                progress.advance(task, count)
                before, done = done, done + count
                if progress.disable and 10 * done // total > 10 * before // total:  # a log gets each tenth
                    print(f"{name}: {100 * done // total}%", file=sys.stderr, flush=True)

            return advance

        path = quantize_model(config, output_dir.expanduser(), calibration_tokens, overwrite, stage)
    print(f"Wrote {path} ({path.stat().st_size / 1e6:,.1f} MB)")


quantize.__signature__ = Signature(  # type: ignore[attr-defined]
    [
        *(each for each in signature(quantize).parameters.values() if each.name != "flags"),
        *(each for each in parameters(EngineConfig) if each.name in ("revision", "threads", "isa")),
    ]
)
