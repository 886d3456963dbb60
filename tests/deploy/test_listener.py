import asyncio
import socket
import ssl

import pytest
import trustme

from specpriv_jax.deploy.server.listener import Listener


async def echo(reader, writer):
    try:
        while line := await reader.readline():
            writer.write(line)
    finally:
        writer.close()


@pytest.mark.parametrize("secure", [False, True])
def test_idle_and_slow_connections_make_way_for_one_in_use(secure):
    server_tls = client_tls = None
    if secure:
        authority, server_tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        client_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.issue_cert("127.0.0.1").configure_cert(server_tls)
        authority.configure_trust(client_tls)

    async def crowd():
        listener = Listener(socket.create_server(("127.0.0.1", 0)), most=5)
        address, idle = listener.getsockname(), []
        server = await asyncio.start_server(echo, sock=listener, ssl=server_tls)
        reader, writer = await asyncio.open_connection(*address, ssl=client_tls)
        for number in range(80):
            idle.append(await asyncio.open_connection(*address))
            idle[-1][1].write(b"\x16" * (number % 2))  # the start of a line, or of a handshake
            writer.write(b"hello\n")
            assert await reader.readline() == b"hello\n"
        ends = await asyncio.gather(*(end.read() for end, _ in idle[:76]), return_exceptions=True)
        assert all(end == b"" or isinstance(end, ConnectionError) for end in ends)
        assert not any(end.at_eof() for end, _ in idle[76:])
        for _, stream in [*idle, (reader, writer)]:
            stream.close()
        server.close()

    asyncio.run(asyncio.wait_for(crowd(), 60))
