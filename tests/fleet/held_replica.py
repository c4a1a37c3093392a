"""The `truestep` command, with every reply held part-way for as long as a file exists.

python held_replica.py FILE serve MODEL ...
"""

import sys
import time
from pathlib import Path

from truestep.scheduling.scheduler import Scheduler
from truestep.tools.cli.main import main

hold, share = Path(sys.argv.pop(1)), Scheduler._share


def share_until_held(scheduler, paced_tokens):
    shares = share(scheduler, paced_tokens)
    if hold.exists():
        shares = {seq: rows for seq, rows in shares.items() if len(seq.output_ids) < 5 + 7 * seq.arrival % 25}
    if not shares:
        time.sleep(0.01)
    return shares


Scheduler._share = share_until_held
sys.exit(main())
