import sys

from hirsel.home.layout import Home
from hirsel.node.keeper.server import serve

serve(Home(sys.argv[1]))
