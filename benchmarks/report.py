"""A month's report over a large fleet, in which each VM sleeps every night."""

import time

from benchmarks.big_fleet import add_sleeps
from benchmarks.figures import Figure
from benchmarks.growth import at_rest

VMS = 100_000


def report(rig, rounds):
    with at_rest(rig, VMS * 20 // 17 + 20, tasks=1000) as hub:  # 17 in 20 are live.
        add_sleeps(hub.sql, months=12, nights=30)
        month = hub.value("SELECT to_char(now() - interval '1 month', 'YYYY-MM')")
        assert hub.api("GET", f"/v1/report?month={month}")["total"]["vms"] >= VMS
        for who, path in {
            "Last month, by 5,000 owners": f"/v1/report?month={month}&by=owner",
            "Last month, by a label": f"/v1/report?month={month}&by=label:team",
            "This month, by 5,000 owners": "/v1/report?by=owner",
            "The overview, 24 hours": "/?last=24h",
            "The overview, 30 days": "/?last=30d",
        }.items():
            samples = []
            for _ in range(rounds):
                started = time.perf_counter()
                hub.api("GET", path)
                samples.append(time.perf_counter() - started)
            note = f"the first took {samples[0]:.2f} s"  # The overview reuses a slow count.
            yield Figure("Report on 100,000 VMs", who, "s", samples, note)
