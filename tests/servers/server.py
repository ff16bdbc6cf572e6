"""A web server for the tests. Its arguments are the host and the port."""

import asyncio
import hashlib
import os
import sys

from tornado import web, websocket

BLOCK = bytes(range(256)) * 256
sent = 0


class Facts(web.RequestHandler):
    def get(self):
        self.write({"port": os.environ["HIRSEL_PORT"], "pid": os.getpid(), "sent": sent})

    def post(self):
        self.write(hashlib.sha256(self.request.body).hexdigest())


class Blocks(web.RequestHandler):
    async def get(self, count):
        global sent
        for _ in range(int(count)):
            self.write(BLOCK)
            await self.flush()
            sent += len(BLOCK)


class Echo(websocket.WebSocketHandler):
    def on_message(self, message):
        self.write_message(message)


async def main():
    routes = [("/", Facts), (r"/blocks/(\d+)", Blocks), ("/echo", Echo)]
    web.Application(routes).listen(int(sys.argv[2]), sys.argv[1])
    print("listening", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
