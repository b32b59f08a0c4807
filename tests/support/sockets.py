"""Bare loopback sockets that misbehave, for a client's error paths."""

import contextlib
import socket
import socketserver
import threading


def http(body, status="200 OK"):
    data = body.encode()
    return f"HTTP/1.1 {status}\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


@contextlib.contextmanager
def refusing():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


@contextlib.contextmanager
def answering(data=b"", heard=None, once=False):
    """Sends `data` to each request, or only the first, and hangs. `heard` collects the requests."""
    heard = [] if heard is None else heard

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(ConnectionError):
                heard.append(self.request.recv(1 << 16).decode())
                if not once or len(heard) == 1:
                    self.request.sendall(data)
                while self.request.recv(1 << 16):
                    pass

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
