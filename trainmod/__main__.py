import sys

from trainmod.cli import main

sys.exit(main())
