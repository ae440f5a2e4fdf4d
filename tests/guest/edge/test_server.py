import signal

from app.guest.protocol import new_secret


def test_refusals_name_the_cause_and_store_nothing(start_edge, hub):
    edge = start_edge("cat")
    callback = {"url": "file:///x", "token": "t"}
    refusals = [
        (edge.deliver(age=400), 401, "check both clocks"),
        (edge.deliver(age=-400), 409, "behind the hub's"),
        (edge.deliver(prompt=None), 400, "prompt must be a string"),
        (edge.deliver(callback=callback), 400, "http(s) url"),
        (edge.deliver(hub_task_id="other"), 400, "webhook-id must equal"),
        (edge.deliver(prompt="x" * (8 << 20)), 413, "8 MiB"),
        (edge.post("t1", "{"), 400, "not a delivery"),
        (edge.post("t1", "[" * 100_000), 400, "not a delivery"),
    ]
    secret, edge.secret = edge.secret, new_secret()
    refusals.append((edge.deliver(), 401, "does not match"))
    for answer, status, cause in refusals:
        assert answer.status == status and cause in answer.json["detail"]
    assert hub.calls == []

    edge.secret = secret
    assert edge.deliver().json == {"state": "running"}


def test_one_connection_carries_many_requests(start_edge):
    edge = start_edge("true")
    line = edge.connect()
    line.connect()
    socket = line.sock
    assert [edge.deliver(age=age, connection=line).status for age in (0, 400, 0)] == [200, 401, 200]
    line.request("GET", "/healthz")
    assert line.getresponse().status == 200
    assert line.sock is socket
    line.close()


def test_512_connections_can_wait_on_a_sleeping_edge(start_edge):
    edge = start_edge("true")
    edge.process.send_signal(signal.SIGSTOP)
    lines = [edge.connect() for _ in range(512)]
    for line in lines:
        line.request("GET", "/healthz")
    edge.process.send_signal(signal.SIGCONT)
    assert {line.getresponse().status for line in lines} == {200}
    for line in lines:
        line.close()
