"""`python -m tape` is the `tape` command."""

import sys

from tape.charrnn.cli import main

if __name__ == "__main__":
    sys.exit(main())
