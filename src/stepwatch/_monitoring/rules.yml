# Prometheus rules for Stepwatch. List this file under `rule_files`, and adjust the thresholds.
# `model_name!=""` leaves out health checks and other requests that ran no model.
# A series' first value is invisible to Prometheus's rates. So where a series is known to have begun
# within the last 5 minutes, these rules take its whole value instead.
groups:
  # One group, so that each alert reads what was recorded in the same evaluation.
  - name: stepwatch
    rules:
      - record: model:stepwatch_requests:rate5m
        expr: |
          sum by (job, model_name, model_version) (
            rate(stepwatch_request_duration_seconds_count{model_name!=""}[5m]))

      - record: model:stepwatch_request_seconds:rate5m
        expr: |
          sum by (job, model_name, model_version) (
            rate(stepwatch_request_duration_seconds_sum{model_name!=""}[5m]))

      - record: model:stepwatch_request_errors:ratio_rate5m
        expr: |
          (
            sum by (job, model_name, model_version) (
              rate(stepwatch_request_duration_seconds_count{model_name!="", outcome="error"}[5m]))
            or 0 * model:stepwatch_requests:rate5m
          ) / (model:stepwatch_requests:rate5m > 0)

      - record: model:stepwatch_request_duration_seconds:p99_5m
        expr: |
          histogram_quantile(0.99, sum by (job, model_name, model_version, le) (
            rate(stepwatch_request_duration_seconds_bucket{model_name!=""}[5m]))) >= 0

      # Failures are often quick, and would hide a slowdown or make a sibling look slow.
      - record: model:stepwatch_ok_requests:rate5m
        expr: |
          sum by (job, model_name, model_version) (
            rate(stepwatch_request_duration_seconds_count{model_name!="", outcome="ok"}[5m]))

      - record: model:stepwatch_ok_request_duration_seconds:mean5m
        expr: |
          sum by (job, model_name, model_version) (
            rate(stepwatch_request_duration_seconds_sum{model_name!="", outcome="ok"}[5m]))
          / (model:stepwatch_ok_requests:rate5m > 0)

      - record: model:stepwatch_queue_share:ratio_rate5m
        expr: |
          sum by (job, model_name, model_version) (rate(stepwatch_queue_duration_seconds_sum[5m]))
          / (model:stepwatch_request_seconds:rate5m > 0)

      - record: step:stepwatch_step_duration_seconds:mean5m
        expr: |
          sum by (job, model_name, model_version, step) (
            rate(stepwatch_step_duration_seconds_sum[5m]))
          / (sum by (job, model_name, model_version, step) (
            rate(stepwatch_step_duration_seconds_count[5m])) > 0)

      - record: step:stepwatch_step_duration_seconds:p99_5m
        expr: |
          histogram_quantile(0.99, sum by (job, model_name, model_version, step, le) (
            rate(stepwatch_step_duration_seconds_bucket[5m])))

      # A step's self time is its samples, plus what is shared, less what is excluded. Most steps
      # have only the first, so the terms are told apart by a label and then added up.
      - record: step:stepwatch_step_share:ratio_rate5m
        expr: |
          sum by (job, model_name, model_version, step) (
            rate(stepwatch_step_duration_seconds_sum[5m])
            or label_replace(
              rate(stepwatch_step_shared_seconds_total[5m]), "term", "shared", "", "")
            or label_replace(
              -rate(stepwatch_step_excluded_seconds_total{step!=""}[5m]), "term", "excluded", "", ""))
          / ignoring (step) group_left () (model:stepwatch_request_seconds:rate5m > 0)

      - record: host:stepwatch_event_loop_lag_seconds:mean5m
        expr: |
          sum by (job, hostname) (rate(stepwatch_event_loop_lag_seconds_sum[5m]))
          / (sum by (job, hostname) (rate(stepwatch_event_loop_lag_seconds_count[5m])) > 0)

      # Slots come and go with workers, so they are averaged over the window too. The busy time is
      # an estimate, which can be a little more than there was.
      - record: host:stepwatch_resource_utilization:ratio_rate5m
        expr: |
          clamp_max(
            sum by (job, hostname, resource, pool) (
              rate(stepwatch_resource_busy_seconds_total[5m]))
            / sum by (job, hostname, resource, pool) (avg_over_time(stepwatch_resource_slots[5m])),
            1)

      # The slots are added up before they are averaged, so a host and its replacement count as one.
      - record: job:stepwatch_resource_utilization:ratio_rate5m
        expr: |
          clamp_max(
            sum by (job, resource, pool) (rate(stepwatch_resource_busy_seconds_total[5m]))
            / avg_over_time(sum by (job, resource, pool) (stepwatch_resource_slots)[5m:]),
            1)

      # For an autoscaler: how many hosts the load would fill. Each is as full as its fullest resource.
      - record: job:stepwatch_busy_replicas:rate5m
        expr: |
          sum by (job) (max by (job, hostname) (host:stepwatch_resource_utilization:ratio_rate5m))

      # With under one request in 10 seconds, a few requests would decide a ratio or a mean.
      - alert: StepwatchRequestsFailing
        expr: |
          model:stepwatch_request_errors:ratio_rate5m > 0.05
          and model:stepwatch_requests:rate5m >= 0.1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests to
            {{ $labels.model_name }}:{{ $labels.model_version }} fail.

      # The baseline ends an hour ago, so that a slowdown does not raise it at once.
      - alert: StepwatchStepSlowedDown
        expr: |
          step:stepwatch_step_duration_seconds:mean5m
            / avg_over_time(step:stepwatch_step_duration_seconds:mean5m[6h] offset 1h) > 2
          and step:stepwatch_step_share:ratio_rate5m > 0.2
          and ignoring (step) model:stepwatch_requests:rate5m >= 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.step }} of {{ $labels.model_name }}:{{ $labels.model_version }} takes
            {{ $value | printf "%.1f" }} times as long as it did.

      # The second half finds a tail that has grown. A p99 needs more requests than a mean does.
      - alert: StepwatchRequestsSlowedDown
        expr: |
          model:stepwatch_ok_request_duration_seconds:mean5m
            / avg_over_time(model:stepwatch_ok_request_duration_seconds:mean5m[6h] offset 1h) > 2
          and model:stepwatch_ok_requests:rate5m >= 0.1
          or model:stepwatch_request_duration_seconds:p99_5m
            / avg_over_time(model:stepwatch_request_duration_seconds:p99_5m[6h] offset 1h) > 3
          and model:stepwatch_requests:rate5m >= 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The mean or the p99 of requests to {{ $labels.model_name }}:{{ $labels.model_version }}
            is {{ $value | printf "%.1f" }} times what it was.

      # A new version has no history, so the two alerts above cannot see that it is slow.
      - alert: StepwatchVersionSlowerThanSibling
        expr: |
          model:stepwatch_ok_request_duration_seconds:mean5m
            / on (job, model_name) group_left () min by (job, model_name) (
              model:stepwatch_ok_request_duration_seconds:mean5m
              and model:stepwatch_ok_requests:rate5m >= 0.1) > 3
          and model:stepwatch_ok_requests:rate5m >= 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Requests to {{ $labels.model_name }}:{{ $labels.model_version }} take
            {{ $value | printf "%.1f" }} times as long as those to its fastest version.

      - alert: StepwatchRequestsQueueing
        expr: |
          model:stepwatch_queue_share:ratio_rate5m > 0.5
          and model:stepwatch_requests:rate5m >= 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Requests to {{ $labels.model_name }}:{{ $labels.model_version }} spend
            {{ $value | humanizePercentage }} of their time in a queue.

      # Under traffic the timer is set every 10 ms, so a mean lag of 5 ms is a loop that is held for
      # a third of the time. One stall, as when a model loads, leaves the window before this fires.
      - alert: StepwatchEventLoopBlocked
        expr: host:stepwatch_event_loop_lag_seconds:mean5m > 0.005
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The event loop on {{ $labels.hostname }} runs {{ $value | humanizeDuration }} late on
            average. With diagnose=True, `stepwatch report` names the code that blocks it.

      # At 85% of one slot, requests that arrive at random wait for about three times their work.
      - alert: StepwatchResourceNearlyFull
        expr: host:stepwatch_resource_utilization:ratio_rate5m > 0.85
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The {{ $labels.resource }} on {{ $labels.hostname }} is {{ $value | humanizePercentage }}
            busy. Add replicas, or see what `stepwatch report` advises.

      # The second half spares a job that has lately had a model whose requests take that long.
      - alert: StepwatchRequestStuck
        expr: |
          max by (job, hostname) (stepwatch_requests_oldest_open_seconds) > 60
          unless max by (job, hostname) (stepwatch_requests_oldest_open_seconds)
            < on (job) group_left () 10 * max by (job) (
              avg_over_time(model:stepwatch_ok_request_duration_seconds:mean5m[1h]))
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            A request on {{ $labels.hostname }} has made no progress for
            {{ $value | humanizeDuration }}. With diagnose=True, `stepwatch report` names its line.

      # A reason's series begins with its first drop, which increase() cannot see. It must have been
      # absent for a while, or one failed scrape would make an old drop look new.
      - alert: StepwatchDataDropped
        expr: |
          increase(stepwatch_dropped_total[15m]) > 0
          or (stepwatch_dropped_total > 0
            unless last_over_time(stepwatch_dropped_total[15m] offset 15m))
        labels:
          severity: warning
        annotations:
          summary: >-
            Stepwatch on {{ $labels.instance }} dropped, folded or failed at something:
            {{ $labels.reason }}.
