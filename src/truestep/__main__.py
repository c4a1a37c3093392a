"""`python -m truestep`."""

import sys

from truestep.tools.cli.main import main

sys.exit(main())
