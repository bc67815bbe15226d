import sys

from pachi.cli import main

sys.exit(main())
