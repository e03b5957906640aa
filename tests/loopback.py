"""A file server with byte ranges. It prints its port, and appends the size of each body sent to a log.

usage: loopback.py DIRECTORY LOG

If DIRECTORY has a file `failures`, with words such as `ok ok 503 stall`, those are the outcomes of the next requests.
Later requests succeed, unless the last word is `...`, which repeats the one before it. A file `token` holds a bearer
token to require, and a file `no_ranges` makes the server ignore Range headers.

A file `statuses` has lines such as `a.tif.msk 500`: the outcome of every request for that name. The name `*` stands for
all missing files, the outcome `page` is an HTML page, and `500-on-get` lets HEAD succeed.
"""

import re
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

PAGE = b"<!DOCTYPE html><html><body>Sign in<br></body></html>"


def pop_scripted_failure():
    script = Path(sys.argv[1], "failures")
    words = script.read_text().split() if script.exists() else []
    if words and words[1:] != ["..."]:
        script.write_text(" ".join(words[1:]))
    return words[0] if words and words[0] != "ok" else None


def get_status(path, method):
    script = Path(sys.argv[1], "statuses")
    statuses = dict(map(str.split, script.read_text().splitlines())) if script.exists() else {}
    status, is_get_only, _ = statuses.get(path.name, "" if path.is_file() else statuses.get("*", "404")).partition("-")
    return None if is_get_only and method != "GET" else status


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        path = Path(sys.argv[1], Path(unquote(urlsplit(self.path).path)).name)
        failure = get_status(path, self.command)
        if failure == "page":
            self.send_response(200)
            self.send_header("Content-Length", str(len(PAGE)))
            self.end_headers()
            return PAGE
        if failure := failure or pop_scripted_failure():
            if failure == "stall":
                Path(sys.argv[1], "stalled").touch()
                time.sleep(600)
            self.send_error(int(failure))
            return b""
        token = Path(sys.argv[1], "token")
        if token.exists() and self.headers.get("Authorization") != f"Bearer {token.read_text()}":
            self.send_error(401)
            return b""
        size, has_ranges = path.stat().st_size, not Path(sys.argv[1], "no_ranges").exists()
        byte_range = has_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        first, last = (int(byte_range[1]), min(int(byte_range[2]), size - 1)) if byte_range else (0, size - 1)
        self.send_response(206 if byte_range else 200)
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("Content-Length", str(last + 1 - first))
        if byte_range:
            self.send_header("Content-Range", f"bytes {first}-{last}/{size}")
        self.end_headers()
        with path.open("rb") as file:
            file.seek(first)
            return file.read(last + 1 - first)

    def do_GET(self):
        body = self.do_HEAD()
        with Path(sys.argv[2]).open("a") as log:
            print(len(body), file=log)
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
