"""Just enough of an SMTP server, on loopback, to see what a client sends."""

import re
import socketserver
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Mail:
    sender: str = ""
    recipients: list[str] = field(default_factory=list)
    data: bytes = b""


class Session(socketserver.StreamRequestHandler):
    def handle(self):
        self.answer(220)
        for line in self.rfile:
            verb, address = line[:4].upper(), re.search("<(.*)>", line.decode())
            if verb == b"MAIL":
                mail = Mail(address[1])
            elif verb == b"RCPT":
                mail.recipients.append(address[1])
            elif verb == b"DATA":
                self.answer(354)
                self.receive(mail)
                continue
            self.answer(221 if verb == b"QUIT" else 250)

    def receive(self, mail):
        for line in self.rfile:
            if line == b".\r\n":
                break
            mail.data += line.removeprefix(b".")
        (self.server.refused if self.server.is_busy else self.server.accepted).append(mail)
        self.answer(451 if self.server.is_busy else 250)

    def answer(self, code):
        self.wfile.write(b"%d .\r\n" % code)


@contextmanager
def smtp_server():
    """It keeps the mail that it has `accepted`, and what it `refused` while it `is_busy`."""
    with socketserver.TCPServer(("127.0.0.1", 0), Session) as server:
        server.accepted, server.refused, server.is_busy = [], [], False
        server.port = server.server_address[1]
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
