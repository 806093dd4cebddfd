import sys

from lightning_nanguard.cli import main

sys.exit(main())
