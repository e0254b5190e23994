import sys

from ray_persona.cli import main

sys.exit(main())
