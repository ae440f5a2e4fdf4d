from prometheus_client import Histogram

from app.core.metrics import observe_all


def test_observing_many_values_equals_observing_each():
    values = [-1, 0, 0.005, 0.0051, 0.25, 3, 3, 1e9]
    together, singly = (Histogram("seconds", "", registry=None) for _ in range(2))

    observe_all(together, values)
    for value in values:
        singly.observe(value)

    def counts(histogram):
        return [s for s in histogram.collect()[0].samples if not s.name.endswith("_created")]

    assert counts(together) == counts(singly)
