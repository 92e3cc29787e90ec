"""Putting the proxy and the scan page on their ports."""

import signal
import socket
import threading
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from pixelwall.core.errors import UsageError
from pixelwall.serving.config import ServerConfig
from pixelwall.serving.console import build_console
from pixelwall.serving.gate import Gate
from pixelwall.serving.middleware import FirewallMiddleware
from pixelwall.serving.relay import Relay


class Server:
    """Holds its ports from the start, so that a busy one is reported before the detector loads."""

    def __init__(self, config: ServerConfig) -> None:
        if config.admin_port is not None and not config.upstream:
            raise UsageError("--admin-port needs --upstream; without one, the scan page is on --port")
        if config.admin_port and config.admin_port == config.port:
            raise UsageError("--admin-port must differ from --port")
        self.config = config
        self.sockets = [bind(config.host, config.port)]
        if config.admin_port is not None:
            self.sockets.append(bind(config.admin_host, config.admin_port))
        self.urls = [_url(listener) for listener in self.sockets]
        self._uvicorn: uvicorn.Server | None = None

    def run(self, gate: Gate, on_listening: Callable[[], None] = lambda: None) -> None:
        """Serve until `stop` or a signal, then let open requests finish."""
        self._uvicorn = uvicorn.Server(
            uvicorn.Config(
                self._application(gate),
                interface="asgi3",
                lifespan="on",
                ws="none",
                log_config=None,
                access_log=False,  # It would hold query strings, and some clients put their key there.
                proxy_headers=False,
                server_header=False,
                date_header=False,
                timeout_keep_alive=75,  # Above the minute for which load balancers keep a connection.
                timeout_graceful_shutdown=self.config.shutdown_timeout,
            )
        )
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again once it has drained, which would turn a clean stop into a kill.
            signal.signal(signal.SIGTERM, lambda *_: self.stop())
        for listener in self.sockets:
            listener.listen()
        on_listening()
        try:
            self._uvicorn.run(self.sockets)
        finally:
            gate.close()

    def stop(self) -> None:
        if self._uvicorn:
            self._uvicorn.should_exit = True

    def _application(self, gate: Gate) -> ASGIApp:
        if not self.config.upstream:
            return build_console(gate)
        relay = Relay(self.config.upstream, self.config.upstream_timeout, gate.telemetry.upstream_failures)
        proxy = FirewallMiddleware(relay, gate, status_prefix="")
        if self.config.admin_port is None:
            return proxy
        console, admin_port = build_console(gate), self.sockets[1].getsockname()[1]

        async def by_port(scope: Scope, receive: Receive, send: Send) -> None:
            is_admin = scope["type"] == "http" and scope["server"][1] == admin_port
            await (console if is_admin else proxy)(scope, receive, send)

        return by_port


def bind(host: str, port: int) -> socket.socket:
    # With the protocol named, asyncio turns off Nagle's algorithm, which delays small answers by 40 ms.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise UsageError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
