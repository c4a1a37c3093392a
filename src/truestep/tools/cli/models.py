"""The commands for the models on disk: `pull` and `list`."""

import sys
from datetime import datetime
from typing import Annotated, Any

from typer import Argument

from truestep.config import EngineConfig
from truestep.errors import ConfigError, printable
from truestep.hardware import mebibytes
from truestep.tools.cli.flags import flags_of, from_flags, with_flags
from truestep.tools.cli.servers import prepare_process

REMOVING = "To remove one: `hf cache rm model/ORG/REPO`, or `ollama rm NAME`."


@with_flags(*flags_of(EngineConfig, only=("revision",)))
def pull(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="ORG/REPO, or hf.co/ORG/REPO:TYPE.")],
    **flags: Any,
) -> None:
    """Download models, and check that they can be served."""
    if flags["revision"] and len(models) > 1:
        raise ConfigError("--revision is for one model, and there are several")
    configs = [from_flags(EngineConfig, flags, model=model, backend="native") for model in models]
    prepare_process(configs[0])
    from truestep.engine.survey import fetch_and_check

    for config in configs:
        files = fetch_and_check(config)
        size = mebibytes(files.checkpoint.weight_bytes)
        print(printable(f"{config.model}: {files.config.task}, {size}, in {files.checkpoint.folder}"))


def list_models() -> None:
    """List the models in Hugging Face's cache and in Ollama's store."""
    from truestep.checkpoints.inventory import stored_models

    rows = [
        (printable(x.name), mebibytes(x.size), datetime.fromtimestamp(x.modified).date().isoformat(), x.store)
        for x in stored_models()
    ]
    if not rows:
        print("There are no models on disk: `truestep pull MODEL` fetches one.", file=sys.stderr)
        return
    width = max(len(name) for name, *_ in rows)
    for name, size, day, store in [("MODEL", "SIZE", "FETCHED", "STORE"), *rows]:
        print(f"{name:<{width}}  {size:>11}  {day:<10}  {store}")
    print(REMOVING, file=sys.stderr)
