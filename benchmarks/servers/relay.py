"""Delays TCP connections on this machine, which needs neither root nor the kernel's netem."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator, Sequence
from functools import partial


async def _forward(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(ConnectionError):
        while data := await source.read(1 << 16):
            loop.call_later(delay, sink.write, data)
    loop.call_later(delay, sink.close)


async def _connect(
    address: str, delay: float, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    try:
        far_reader, far_writer = await asyncio.open_connection(*address.split(":"))
    except ConnectionError:  # the task has not started yet
        return writer.close()
    await asyncio.gather(_forward(reader, far_writer, delay), _forward(far_reader, writer, delay))


@contextlib.contextmanager
def delayed(addresses: Sequence[str], delay: float) -> Iterator[list[str]]:
    """Yields another address for each, through which data takes `delay` seconds each way."""
    loop = asyncio.new_event_loop()
    servers = [
        loop.run_until_complete(
            asyncio.start_server(partial(_connect, address, delay), "127.0.0.1", 0)
        )
        for address in addresses
    ]
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield [f"127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in servers]
    finally:
        for server in servers:
            loop.call_soon_threadsafe(server.close)
