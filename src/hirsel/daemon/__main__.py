"""`python -m hirsel.daemon HOME REQUEST`. Users start it with `hirsel up`, `join`, `run` or `submit`."""

import json
import sys

from hirsel.daemon.main import main
from hirsel.home.layout import Home

main(Home(sys.argv[1]), json.loads(sys.argv[2]))
