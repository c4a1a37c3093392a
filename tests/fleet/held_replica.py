"""The `truestep` command, with every reply held part-way for as long as a file exists.

python held_replica.py FILE serve MODEL ...
"""

import sys
import time
from pathlib import Path

from truestep.core.engine import EngineCore
from truestep.core.scheduler import Scheduler
from truestep.tools.cli.main import main

hold, share = Path(sys.argv.pop(1)), Scheduler._share_tokens
step = EngineCore.step


def share_until_held(scheduler):
    shares = share(scheduler)
    if hold.exists():
        shares = {seq: rows for seq, rows in shares.items() if len(seq.output_ids) < 5 + 7 * seq.arrival % 25}
    return shares


def step_or_poll(core):
    if not step(core):
        time.sleep(0.01)
    return True


Scheduler._share_tokens, EngineCore.step = share_until_held, step_or_poll
sys.exit(main())
