# promtool test rules deploy/prometheus/alerts.test.yml
# Each test lists all that is firing, so it also shows that nothing else is.
rule_files: [alerts.yml]

tests:
  - name: an installation with one dead API, short blips and a mode on purpose is quiet
    interval: 1m
    input_series:
      - &api { series: 'up{job="ebbtide-api", instance="a"}', values: 1x200 }
      - &worker { series: 'up{job="ebbtide-worker"}', values: 1x200 }
      - { series: 'up{job="ebbtide-api", instance="b"}', values: 0x200 }
      - { series: 'ebbtide_store_up{store="postgresql"}', values: 1 0 1x200 }
      - { series: ebbtide_census_age_seconds, values: 60x200 }
      - { series: ebbtide_beat_age_seconds, values: 1 Inf 1x200 }
      - { series: 'ebbtide_pass_age_seconds{kind="upkeep"}', values: 5 Inf 5x200 }
      - { series: 'ebbtide_pass_failures_total{kind="upkeep"}', values: 0 1x200 }
      - { series: 'ebbtide_pass_items_total{outcome="delivered"}', values: 0+9x200 }
      - { series: ebbtide_oldest_queued_task_age_seconds, values: 800x200 }
      - { series: 'ebbtide_breakers_open{kind="target"}', values: 1x3 0x200 }
      - { series: ebbtide_vms_leaked, values: 0x200 }
      - { series: ebbtide_vms_unavailable, values: 1x8 0x200 }
      - { series: ebbtide_sweep_overdue_seconds, values: 60x200 }
      - { series: 'ebbtide_problems{kind="delete_failing"}', values: 1x4 0x200 }
      - { series: 'ebbtide_problems{kind="channel_failing"}', values: 1x4 0x200 }
      - { series: 'ebbtide_brake_on{brake="mode"}', values: 1x200 }
      - { series: 'ebbtide_brake_on{brake="paused"}', values: 1x100 0x100 }
      - { series: 'ebbtide_brake_on{brake="warning_undelivered"}', values: 1x4 0x200 }
      - { series: 'ebbtide_signals_total{outcome="debounced"}', values: 0+95x200 }
      - { series: 'ebbtide_signals_total{outcome="gone"}', values: 0+5x200 }
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[3h])
        eval_time: 3h
        exp_samples: []

  - name: nothing can be scraped
    interval: 1m
    input_series:
      - { series: 'up{job="ebbtide-api"}', values: 0x20 }
    promql_expr_test:
      - expr: &firing count without (alertstate, severity, job) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - { labels: '{alertname="EbbtideApiDown"}', value: 1 }
          - { labels: '{alertname="EbbtideWorkerMetricsMissing"}', value: 1 }

  - name: PostgreSQL is down, which is also why there is no census
    interval: 1m
    input_series:
      - *api
      - *worker
      - { series: 'ebbtide_store_up{store="postgresql"}', values: 0x20 }
      - { series: 'ebbtide_store_up{store="redis"}', values: 1x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="EbbtideStoreDown", store="postgresql"}', value: 1 }

  - name: PostgreSQL answers, but the census fails and then grows old
    interval: 1m
    input_series:
      - *api
      - *worker
      - { series: 'ebbtide_store_up{store="postgresql"}', values: 1x20 }
      - { series: ebbtide_census_age_seconds, values: _x10 400+60x10 }
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples: &stale
          - { labels: '{alertname="EbbtideCensusStale"}', value: 1 }
      - { expr: *firing, eval_time: 20m, exp_samples: *stale }

  - name: a dead beat is one alert, and a pass that stays stalled after it is another
    interval: 1m
    input_series:
      - *api
      - *worker
      - { series: ebbtide_beat_age_seconds, values: 60+60x4 1x10 }
      - { series: 'ebbtide_pass_age_seconds{kind="upkeep"}', values: 60+60x15 }
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - { labels: '{alertname="EbbtideBeatStopped"}', value: 1 }
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - { labels: '{alertname="EbbtidePassStalled", kind="upkeep"}', value: 1 }

  - name: passes and calls keep failing, and tasks pay for it
    interval: 1m
    input_series:
      - *api
      - *worker
      - { series: 'ebbtide_pass_failures_total{kind="upkeep"}', values: 0+1x20 }
      - { series: 'ebbtide_pass_items_total{kind="delete_vms", outcome="errors"}', values: 0+1x20 }
      - { series: 'ebbtide_pass_items_total{outcome="executor_lost"}', values: 0x10 1x10 }
      - { series: ebbtide_oldest_queued_task_age_seconds, values: 600+60x20 }
      - { series: 'ebbtide_breakers_open{kind="target"}', values: 1x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="EbbtidePassFailing", kind="upkeep"}', value: 1 }
          - { labels: '{alertname="EbbtidePassFailing", kind="delete_vms"}', value: 1 }
          - { labels: '{alertname="EbbtideTasksLost", outcome="executor_lost"}', value: 1 }
          - { labels: '{alertname="EbbtideTasksWaiting"}', value: 1 }
          - { labels: '{alertname="EbbtideBreakerOpen", kind="target"}', value: 1 }

  - name: the first leak fires once, however many APIs report it
    interval: 1m
    input_series:
      - { series: 'ebbtide_vms_leaked{instance="a"}', values: 0 1x5 }
      - { series: 'ebbtide_vms_leaked{instance="b"}', values: 0 1x5 }
    alert_rule_test:
      - alertname: EbbtideVmLeaked
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: "Recycled VMs may still exist at their provider: 1."
              runbook_url: docs/how-to/runbook.md#ebbtidevmleaked

  - name: VMs are not being looked after
    interval: 1m
    input_series:
      - *api
      - *worker
      - { series: ebbtide_vms_unavailable, values: 2x200 }
      - { series: ebbtide_sweep_overdue_seconds, values: 0+60x200 }
      - { series: 'ebbtide_problems{kind="power_failing"}', values: 1x200 }
      - { series: 'ebbtide_problems{kind="channel_failing"}', values: 1x200 }
      - { series: 'ebbtide_brake_on{brake="silent_provider"}', values: 1x200 }
      - { series: 'ebbtide_brake_on{brake="paused"}', values: 1x200 }
      - { series: 'ebbtide_signals_total{outcome="recorded"}', values: 0+80x200 }
      - { series: 'ebbtide_signals_total{outcome="unknown"}', values: 0+20x200 }
    promql_expr_test:
      - expr: *firing
        eval_time: 2h1m
        exp_samples:
          - { labels: '{alertname="EbbtideVmUnavailable"}', value: 1 }
          - { labels: '{alertname="EbbtideSweepLate"}', value: 1 }
          - { labels: '{alertname="EbbtideProviderCallsFailing", kind="power_failing"}', value: 1 }
          - { labels: '{alertname="EbbtideChannelFailing"}', value: 1 }
          - { labels: '{alertname="EbbtideSafetyBrakeOn", brake="silent_provider"}', value: 1 }
          - { labels: '{alertname="EbbtideBrakeLeftOn", brake="paused"}', value: 1 }
          - { labels: '{alertname="EbbtideSignalsRejected"}', value: 1 }
