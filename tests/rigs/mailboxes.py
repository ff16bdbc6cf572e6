"""An HTTP server and an SMTP server on loopback, which keep what they are sent."""

import email
import email.policy
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from rigs.pools import eventually


class Webhook(ThreadingHTTPServer):
    """It answers with `status`, and only once `open` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.status, self.open = 200, threading.Event()
        self.asked, self.taken = [], []
        self.url = f"json://127.0.0.1:{self.server_port}/s3cret"
        self.open.set()

    def about(self, words):
        """Wait for a message with these words in its title."""
        return eventually(lambda: next((each for each in self.taken if words in each["title"]), None))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        status = server.status
        server.asked.append(message)
        server.open.wait()
        if status == 200:
            server.taken.append(message)
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *words):
        pass


@contextmanager
def webhook():
    with Webhook() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.open.set()
            server.shutdown()


@contextmanager
def mail_server():
    """Yield a URL, and the list of the mails that reach it."""
    from aiosmtpd.controller import Controller

    mails = []

    class Keep:
        async def handle_DATA(self, server, session, envelope):
            mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Controller(Keep(), hostname="127.0.0.1", port=port, ready_timeout=60)
    server.start()
    try:
        yield f"mailto://127.0.0.1:{port}?from=pool@example.org&to=ada@example.org", mails
    finally:
        server.stop()
