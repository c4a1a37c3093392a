"""`python -m truestep`."""

import sys

from truestep.cli.main import main

sys.exit(main())
