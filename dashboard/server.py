"""Start Streamlit so that it talks to nobody but the browser."""

import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
import time
import webbrowser
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from moescope.analysis.sources.discovery import discover
from moescope.analysis.sources.source import InputError

FIRST_PORT = 8501
LOOPBACK = ("localhost", "127.0.0.1", "::1")
OPTIONS = {
    "browser.gatherUsageStats": False,
    "client.showErrorLinks": False,
    "client.toolbarMode": "viewer",
    "global.developmentMode": False,
    "global.disableWidgetStateDuplicationWarning": True,
    "logger.enableRich": False,
    "logger.hideWelcomeMessage": True,
    "logger.level": "warning",
    "runner.magicEnabled": False,
    "runner.postScriptGC": False,
    "server.enableAgentApi": False,
    "server.enableCORS": True,
    "server.enableStaticServing": False,
    "server.enableXsrfProtection": True,
    "server.fileWatcherType": "none",
    "server.headless": True,
    "server.maxUploadSize": 2000,  # MB. An upload passes through memory.
    "theme.baseFontSize": 15,
    "theme.light.primaryColor": "#0072B2",
    "theme.dark.primaryColor": "#3D9FD9",
}


def serve(sources: Sequence[Path], port: int | None = None, browser: bool = True, host: str = "127.0.0.1") -> None:
    """Serve these sources, and whatever lies under those that are folders, until interrupted."""
    for source in sources:
        if not source.is_dir():
            discover(source)  # Report a wrong name in the terminal, not later in the browser.
    claim = _claim_port(host, port)
    port = claim.getsockname()[1]

    import streamlit as st
    from starlette.middleware import Middleware
    from streamlit import net_util

    from moescope.dashboard.login import RequireToken

    # To judge a request from another origin, Streamlit asks an outside service for this machine's address.
    net_util.get_external_ip = net_util.get_internal_ip = lambda: None  # type: ignore[assignment]
    options = OPTIONS | {"server.address": host, "server.port": port}
    if host in LOOPBACK:
        # A web page could otherwise point a name of its own at this machine, and read the dashboard under it.
        options["server.allowedHosts"] = list(LOOPBACK)
    token = secrets.token_hex(24)
    script = Path(__file__).with_name("app.py")
    # The server passes a signal on once it has shut down. As an exception, it lets the uploads be removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with claim, tempfile.TemporaryDirectory(prefix="moescope-") as folder, suppress(KeyboardInterrupt):
        uploads = Path(folder, "uploads")
        uploads.mkdir()
        launcher = Path(folder, "open.html") if browser else None
        threading.Thread(target=_announce, args=(host, port, token, launcher), daemon=True).start()
        sys.argv = [str(script), str(uploads), *map(str, sources)]
        st.App(script, middleware=[Middleware(RequireToken, token=token)]).run(config=options)


def _claim_port(host: str, asked: int | None) -> socket.socket:
    """Streamlit is slow to listen. Holding the UDP port of that number keeps another dashboard off it meanwhile."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in [asked] if asked else range(FIRST_PORT, FIRST_PORT + 100):
        try:
            with ExitStack() as on_failure:
                claim = on_failure.enter_context(socket.socket(family, socket.SOCK_DGRAM))
                claim.bind((host, port))
                socket.create_server((host, port), family=family).close()
                on_failure.pop_all()
                return claim
        except OSError as error:
            cause = error.strerror.partition(" (")[0] if error.strerror else error
    raise InputError(f"cannot listen on {host}, port {port}: {cause}. Choose another --port or --host.")


def _announce(host: str, port: int, token: str, launcher: Path | None) -> None:
    """Print the address once it answers. With a `launcher`, which is a private file to write, also open it."""
    host = "127.0.0.1" if host == "0.0.0.0" else "::1" if host == "::" else host
    while True:
        with suppress(OSError), socket.create_connection((host, port)):
            break
        time.sleep(0.1)
    origin = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    url = f"{origin}/?token={token}"
    print(f"The dashboard is at {url} (Ctrl-C stops it).", file=sys.stderr, flush=True)
    # With no desktop, Python would start a text browser in this terminal.
    if launcher and (sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys()):
        # Every user can read a browser's command line, so the token must not stand in it.
        launcher.write_text(f'<meta http-equiv="refresh" content="0;url={url}">')
        webbrowser.open(launcher.as_uri())
