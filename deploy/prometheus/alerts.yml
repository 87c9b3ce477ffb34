# Metrics read from the database or Redis are equal on every replica, so rules aggregate them with `max`.
# Per-instance metrics are aggregated with `sum`.
groups:
  - name: banditd-service
    rules:
      - alert: BanditdDown
        expr: absent(up{job="banditd"} == 1)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: No instance answers a scrape. Check that banditd runs and that Prometheus has a reader key.

      - alert: BanditdDegradedAnswers
        # A rate needs two samples in its range, and Prometheus scrapes once a minute by default. `for` exceeds
        # the range, so that a single spike does not fire.
        expr: sum(rate(banditd_degraded_total[2m30s])) > 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: Visitors get the control because the database is unreachable or slow. Check the database.

      - alert: BanditdStoreDown
        expr: min by (store) (banditd_store_up) == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: An instance cannot reach the {{ $labels.store }}. Its log has the cause.

      - alert: BanditdDatabaseLatency
        expr: max(banditd_database_latency_timeout_ratio) > 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The database is too far away for BANDITD_CHOOSE_TIMEOUT. Move it closer, or raise the timeout.

      - alert: BanditdDatabaseReadOnly
        expr: max(banditd_database_read_only) == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The database refuses writes. Point its host name at the primary, or make it writable.

      - alert: BanditdFaults
        # Detects a full Redis, which counts as up but rejects writes to the journal.
        expr: sum by (kind) (rate(banditd_faults_total{kind=~"cache|internal"}[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Faults of kind {{ $labels.kind }} keep occurring. The log has the cause.

      - alert: BanditdWebhookFailures
        # The share keeps a few deliveries from a stranger, or buyers who refused consent, from firing it.
        expr: |
          sum by (source, outcome) (increase(banditd_webhook_events_total{outcome=~"bad_signature|unusable"}[1h])) >= 5
            > on (source) group_left
          0.5 * sum by (source) (increase(banditd_webhook_events_total{outcome!="ignored"}[1h]))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Most {{ $labels.source }} webhook events end as {{ $labels.outcome }}. The log has the cause.

      - alert: BanditdErrors
        expr: sum(rate(banditd_requests_total{status=~"5.."}[5m])) / sum(rate(banditd_requests_total[5m])) > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Over 1% of requests fail. See the faults on the service's dashboard.

      - alert: BanditdJournalGrowing
        # Fires if the journal grows or stays the same size. A shrinking journal needs no action.
        expr: max(banditd_journal_depth) > 0 and max(delta(banditd_journal_depth[2m30s])) >= 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: Rewards are queued in Redis. Restore the database connection, and do not flush Redis.

      - alert: BanditdJournalNearlyFull
        expr: max(banditd_journal_depth / banditd_journal_cap) > 0.8
        labels:
          severity: critical
        annotations:
          summary: Rewards will soon be refused. Restore the database connection, or raise BANDITD_JOURNAL_CAP.

      - alert: BanditdJournalEntrySetAside
        expr: max(banditd_journal_set_aside) > 0
        labels:
          severity: warning
        annotations:
          summary: A queued reward could not be read, and has not been counted.

      - alert: BanditdJournalOrphaned
        expr: max(banditd_journal_orphaned) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Rewards are queued for the database that this one was restored from. If it has been replaced, run banditd adopt-journal.

      - alert: BanditdNotificationsDelayed
        expr: max(banditd_notification_delay_seconds) > 900
        labels:
          severity: warning
        annotations:
          summary: A notification has waited for over 15 minutes. The console's Notifications page has the cause.

  - name: banditd-experiments
    rules:
      - alert: BanditdStaleWeights
        expr: max by (experiment) (banditd_weights_staleness_seconds) > 60
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The weights of {{ $labels.experiment }} lag behind its evidence. Check the log and the CPU.

      - alert: BanditdUnmatchedRewards
        expr: |
          max by (experiment) (banditd_health_warning{check="unmatched_rewards"})
            and on (experiment) banditd_experiment_info{state="running"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The rewards of {{ $labels.experiment }} match no decision. Send choose and reward the same id.

      - alert: BanditdCountMismatch
        expr: |
          max by (experiment) (banditd_health_warning{check="count_mismatch"})
            and on (experiment) banditd_experiment_info{state="running"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The counts of {{ $labels.experiment }} do not fit its probabilities. Run banditd check.

      - alert: BanditdUnreliableResult
        expr: |
          max by (experiment, check) (banditd_health_affects_result{check!~"unmatched_rewards|count_mismatch"})
            and on (experiment) banditd_experiment_info{state="running"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The check {{ $labels.check }} could change the result of {{ $labels.experiment }}. The console says what to do.

      - alert: BanditdHealthWarning
        expr: |
          max by (experiment, check) (banditd_health_warning{check!~"unmatched_rewards|count_mismatch"})
            unless on (experiment, check) banditd_health_affects_result
            and on (experiment) banditd_experiment_info{state="running"}
        for: 1h
        labels:
          severity: info
        annotations:
          summary: The check {{ $labels.check }} fails for {{ $labels.experiment }}. The console says what to do.

      - alert: BanditdGuardrailBreached
        expr: |
          max by (experiment, variant) (banditd_variant_suspended)
            unless on (experiment) banditd_experiment_info{state="finished"}
        labels:
          severity: warning
        annotations:
          summary: In {{ $labels.experiment }}, {{ $labels.variant }} has breached a guardrail and is suspended. Retire or resume it.

      - alert: BanditdVerdictReached
        expr: |
          max by (experiment, action, variant) (banditd_advice{action!="wait"})
            unless on (experiment) banditd_experiment_info{state="finished"}
            unless on (experiment) banditd_health_affects_result
        for: 2m
        labels:
          severity: info
        annotations:
          summary: >-
            The advice for {{ $labels.experiment }} is to
            {{ if eq $labels.action "ship" }}ship{{ else }}keep the control,{{ end }} {{ $labels.variant }}.
            Finish it to serve that to everyone.

      - alert: BanditdWinnerFound
        expr: |
          max by (experiment, winner) (banditd_verdict{state="winner"})
            unless on (experiment) banditd_experiment_info{state="finished"}
            unless on (experiment) banditd_health_affects_result
        for: 5m
        labels:
          severity: info
        annotations:
          summary: The winner of {{ $labels.experiment }} is {{ $labels.winner }}. Finish it to serve that to everyone.
