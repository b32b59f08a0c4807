"""A proxy in front of a real server, with the habits and faults that proxies have."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests


@contextlib.contextmanager
def gateway(upstream, refuse=lambda body: None, edit=lambda body, reply: None):
    """`refuse` may change a POST or give a status for it. `edit` may change a whole chat reply."""

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = json.loads(data) if data else None
            status, content = body and refuse(body), b""
            if not status:
                with requests.Session() as session:
                    session.trust_env = False
                    answer = session.request(self.command, upstream + self.path, json=body)
                status, content = answer.status_code, answer.content
                if answer.ok and self.path == "/v1/chat/completions" and not body.get("stream"):
                    reply = answer.json()
                    edit(body, reply)
                    content = json.dumps(reply).encode()
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST = relay

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
