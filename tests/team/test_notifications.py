"""In a shared pool, a user's URL is theirs alone, and is opened with their rights."""

import json

from rigs.pools import PYTHON
from rigs.team import UIDS

SERVER = """
import http.server, psutil
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        (caller,) = [x.pid for x in psutil.net_connections() if x.laddr == self.client_address]
        print(*psutil.Process(caller).uids(), flush=True)
        self.send_response(200)
        self.end_headers()
with http.server.HTTPServer(("127.0.0.1", 8099), Handler) as server:
    server.handle_request()
"""


def test_a_users_url_is_opened_as_that_user_and_hidden_from_others(team):
    root = team.start()
    alice, bob = team.user("alice"), team.user("bob")
    job = alice.submit("--notify", "json://127.0.0.1:8099/s3cret", "true")

    # The first tries find no server, and are repeated.
    assert root.execute(PYTHON, "-c", SERVER).stdout.split() == [str(UIDS["alice"])] * 3
    assert "notify" not in bob.show(job)
    assert "s3cret" not in json.dumps(root.show(job)) + root.log()
