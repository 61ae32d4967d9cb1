"""Remove noise from many calls at once: python examples/denoise_server.py nsnet2.onnx [PORT]

It listens at ws://127.0.0.1:8765, and needs tornado. A caller sends binary messages of up to a second of 16 kHz mono
samples, as little-endian float32, and gets the clean samples back in that form. The text message "end" fetches the last
of them and ends the call.
"""

import asyncio
import sys

import numpy as np
from denoise import HOP, RATE, denoiser
from tornado import httpserver, netutil, web, websocket

import rillet

CALLS, PORT = 64, 8765
SAMPLE = np.dtype("<f4")
BAD_DATA, TRY_LATER = 1007, 1013  # WebSocket's codes for closing


class Batcher:
    """Gathers the blocks that arrive within half a hop of each other, and runs them in one push."""

    def __init__(self, pool):
        self.pool, self.blocks, self.results = pool, {}, None

    async def push(self, stream, samples):
        self.blocks[stream] = {"noisy": samples[None]}
        self.results = self.results or asyncio.create_task(self.run())
        return (await self.results)[stream]

    async def run(self):
        await asyncio.sleep(HOP / RATE / 2)
        blocks, self.blocks, self.results = self.blocks, {}, None
        return self.pool.push(blocks)


class Call(websocket.WebSocketHandler):
    """tornado waits for `on_message` before it reads on, so a caller who sends too fast is slowed down."""

    def initialize(self, batcher):
        self.batcher, self.stream, self.turn = batcher, None, asyncio.Lock()

    def open(self):
        try:
            self.stream = self.batcher.pool.stream()
        except rillet.StreamError:
            self.close(TRY_LATER, "the server is full")

    async def on_message(self, message):
        async with self.turn:
            if self.stream is None:
                return
            if message == "end":
                await self.send(self.stream.flush())
                self.hang_up()
            elif isinstance(message, bytes) and len(message) % SAMPLE.itemsize == 0:
                await self.send(await self.batcher.push(self.stream, np.frombuffer(message, SAMPLE)))
            else:
                self.hang_up(BAD_DATA, 'send whole float32 samples, or "end"')

    async def send(self, outputs):
        try:
            if outputs["clean"].size:
                await self.write_message(outputs["clean"].astype(SAMPLE).tobytes(), binary=True)
        except websocket.WebSocketClosedError:
            self.hang_up()

    def hang_up(self, code=1000, reason=None):
        stream, self.stream = self.stream, None
        if stream:
            stream.close()
        self.close(code, reason)

    def on_close(self):
        self.leaving = asyncio.create_task(self.leave())

    async def leave(self):
        async with self.turn:  # a block of this call may still be waiting for its push
            self.hang_up()


def listen(model, port=PORT, calls=CALLS):
    """Gives the server and its port, which the system chooses if `port` is 0."""
    pool = denoiser(model).pulse("T").compile().pool(calls)
    app = web.Application([("/", Call, {"batcher": Batcher(pool)})], websocket_max_message_size=RATE * SAMPLE.itemsize)
    server, sockets = httpserver.HTTPServer(app), netutil.bind_sockets(port, "127.0.0.1")
    server.add_sockets(sockets)
    return server, sockets[0].getsockname()[1]


async def main(model, port=PORT):
    _, port = listen(model, int(port))
    print(f"Listening at ws://127.0.0.1:{port}", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:])) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
