"""The proxy in front of an upstream that answers at once."""

import asyncio
from collections.abc import Iterator
from functools import partial
from http.client import HTTPConnection

from benchmarks.serving_rig import CHAT, free_port, litellm, post, post_all, request
from benchmarks.suite.bench import Bench, Row


def serve(bench: Bench) -> Iterator[Row]:
    ports = {"ours": bench.server[0], "no proxy": bench.upstream}
    if bench.litellm:
        ports["LiteLLM's proxy"] = port = free_port()
        bench.servers.enter_context(litellm(bench.litellm, port, bench.upstream))
    seen_before = {f"{name}, cached": file for name, file in list(bench.clean.items())[:2]}
    for name, file in ({"text": None} | seen_before).items():
        connections = {who: HTTPConnection("127.0.0.1", port) for who, port in ports.items()}
        times = bench.times(
            {who: partial(post, c, CHAT, request(file)) for who, c in connections.items()}, 30
        )
        ours = times.pop("ours")
        yield from (Row("HTTP", name, ours, *peer) for peer in times.items())

    for (name, file), count in zip(list(bench.clean.items())[:2], (64, 16), strict=True):
        files = [file] * count

        def through_proxy(files: list[bytes] = files) -> None:
            asyncio.run(post_all(ports["ours"], [request(bench.unseen(file)) for file in files], 16))

        yield bench.versus(
            "HTTP",
            f"{count} of {name}, 16 clients",
            through_proxy,
            "`scan_many`",
            lambda files=files: list(bench.firewall.scan_many(files)),
        )
