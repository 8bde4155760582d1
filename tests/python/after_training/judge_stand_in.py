"""A chat endpoint that judges by a rule, in place of a language model."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def prefers_longer(first, second):
    return "A" if len(first) > len(second) else "B" if len(first) < len(second) else "tie"


class Judge(ThreadingHTTPServer):
    """`decide` gets the two answers. Each entry of `failures` is the status of one of the next requests."""

    request_queue_size = 64

    def __init__(self, decide=prefers_longer, key=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.decide, self.key = decide, key
        self.requests, self.failures = [], []
        url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reward = {"kind": "judge", "url": url, "model": "strict", "rubric": "Longer is better."}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(body)
        sent = self.headers["authorization"]
        if sent != (self.server.key and f"Bearer {self.server.key}"):
            return self.reply(401, {"error": {"message": f"{sent} is wrong"}})
        if self.path != "/v1/chat/completions" or self.server.failures:
            return self.reply(self.server.failures.pop() if self.server.failures else 404, {})
        content = body["messages"][1]["content"]
        # Any images come before the text.
        text = content if isinstance(content, str) else content[-1]["text"]
        _, first, second = (json.loads(line.split(": ", 1)[1]) for line in text.split("\n\n"))
        # A careless judge repeats what it has read.
        content = f"I have read {first} and {second}\nVerdict: {self.server.decide(first, second)}"
        self.reply(200, {"choices": [{"message": {"role": "assistant", "content": content}}]})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass
