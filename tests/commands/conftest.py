import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@pytest.fixture
def mock_endpoint():
    """A loopback endpoint. `respond` maps a request body to content, message fields or an HTTP status."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            output = server.respond(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            status, body = output, {}
            if not isinstance(output, int):
                message = {"role": "assistant"} | ({"content": output} if isinstance(output, str) else output)
                finish_reason = message.pop("finish_reason", "stop")
                status, body = 200, {"choices": [{"message": message, "finish_reason": finish_reason}]}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.socket.listen(64)  # the default backlog is below remote.concurrency
    server.respond = lambda _: "Fine."
    server.name = f"http://127.0.0.1:{server.server_port}/v1#mock"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
