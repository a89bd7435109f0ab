"""`python -m safe_dist` is `safe-dist`."""

import sys

from safe_dist._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
