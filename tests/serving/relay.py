"""A server on loopback that passes requests on to a real one, and may change either side."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@contextlib.contextmanager
def listening(respond):
    """`respond` takes the path, the body and the headers, and gives a status and an answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer = respond(self.path, sent and json.loads(sent), self.headers)
            content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
            with contextlib.suppress(ConnectionError):  # the client gave up
                self.send_response(status)
                self.send_header("Location", "/moved")
                self.end_headers()
                self.wfile.write(content)

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def relayed(url, key, *, asking=dict, answering=dict, openai_alone=True, busy=()):
    """With `openai_alone`, nothing shows which program is behind it."""

    def respond(path, body, _):
        if path in busy:
            return 503, {}
        if openai_alone and not path.startswith("/v1/"):
            return 404, {}
        if body and (body := asking(body)) is None:
            return 400, {"error": "not supported"}
        if openai_alone and body and "logprobs" in body:
            # Or a random model would often draw half a character, which llama.cpp cannot return.
            body["logit_bias"] = [["~", 1000]]
        done = client.request("POST" if body else "GET", url + path, json=body or None)
        answer = json.loads(done.text)
        if path.startswith("/v1/models") and openai_alone:
            answer = {"data": [{"id": one["id"]} for one in answer["data"]]}
        return done.status_code, answering(answer)

    client = httpx.Client(headers={"Authorization": f"Bearer {key}"}, trust_env=False, timeout=60)
    with client, listening(respond) as own:
        yield own
