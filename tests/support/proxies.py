"""A proxy of the tests' own, named in the environment."""


def use_proxy(monkeypatch, url, no_proxy, knows_loopback):
    """Unless it `knows_loopback`, the tests' own servers pass for hosts elsewhere."""
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, url)
    monkeypatch.setenv("no_proxy", no_proxy)
    monkeypatch.delenv("NO_PROXY", raising=False)
    if not knows_loopback:
        monkeypatch.setattr("app.core.outbound.proxies._LOOPBACK", "localhost")
        monkeypatch.setattr("app.core.outbound.proxies.is_loopback", lambda _: False)
        monkeypatch.setattr("app.core.outbound.http.is_loopback", lambda _: False)


CASES = (
    ("no_proxy", "loopback", "proxied"),
    [("", True, False), ("", False, True), ("example.com,127.0.0.0/24", False, False)],
)
