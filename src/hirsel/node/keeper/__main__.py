import sys

from hirsel.home.layout import Home
from hirsel.home.users import UserHome
from hirsel.node.keeper.server import serve

home = Home(sys.argv[1])
serve(UserHome(home, sys.argv[2]) if sys.argv[2:] else home)
