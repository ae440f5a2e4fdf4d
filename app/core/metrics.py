"""What processes count as they work. Label values come from fixed sets, never from users."""

from prometheus_client import Counter, Histogram

_SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 3600)

PASS_ITEMS = Counter("ebbtide_pass_items", "What passes did, as in Flower.", ["kind", "outcome"])
PASS_FAILURES = Counter("ebbtide_pass_failures", "Passes that ended in an error.", ["kind"])

ORPHANS_DISCOVERED = Counter("ebbtide_orphans_discovered", "Orphaned tasks claimed by the sweep.")
ORPHANS_REDELIVERED = Counter("ebbtide_orphans_redelivered", "Orphans that an executor accepted.")
DELIVERY_LATENCY = Histogram(
    "ebbtide_delivery_latency_seconds",
    "From a task's submission to the start of the attempt that was accepted.",
    buckets=_SECONDS,
)

DEADLINE_LATENESS = Histogram(
    "ebbtide_deadline_lateness_seconds",
    "From a VM's deadline to the sweep's action.",
    ["action"],
    buckets=_SECONDS,
)
RECYCLES = Counter("ebbtide_recycles", "VMs that reached their end.", ["method", "result"])
SIGNALS = Counter("ebbtide_signals", "Signals, by what became of them.", ["outcome"])
