"""`python -m burnjax`."""

import sys

from burnjax.cli import main

sys.exit(main())
