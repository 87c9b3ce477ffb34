# Run by test-alerts.sh. Instances a and b are replicas, so each alert must fire once for both.
# Every series has one sample a minute, which is Prometheus' default scrape interval.
rule_files: [alerts.yml]
evaluation_interval: 30s

tests:
  - name: BanditdDown fires only when all instances are down
    interval: 1m
    input_series:
      - {series: 'up{job="banditd", instance="a"}', values: 1 0x10}
      - {series: 'up{job="banditd", instance="b"}', values: 1x5 0x5}
    alert_rule_test:
      - {alertname: BanditdDown, eval_time: 5m}
      - alertname: BanditdDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No instance answers a scrape. Check that banditd runs and that Prometheus has a reader key.

  - name: degraded responses alert during an outage, but not after a brief spike or a restart
    interval: 1m
    input_series:
      - {series: 'banditd_degraded_total{instance="a"}', values: 0 40x5 0x3 40+40x6}
      - {series: 'banditd_degraded_total{instance="b"}', values: 0x9 40+40x6}
    alert_rule_test:
      - {alertname: BanditdDegradedAnswers, eval_time: 2m}
      - {alertname: BanditdDegradedAnswers, eval_time: 4m}
      - {alertname: BanditdDegradedAnswers, eval_time: 9m}
      - alertname: BanditdDegradedAnswers
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Visitors get the control because the database is unreachable or slow. Check the database.

  - name: a store alerts when one instance cannot reach it
    interval: 1m
    input_series:
      - {series: 'banditd_store_up{instance="a", store="ledger"}', values: 1 0 1x8}
      - {series: 'banditd_store_up{instance="a", store="cache"}', values: 1x10}
      - {series: 'banditd_store_up{instance="b", store="cache"}', values: 1x4 0x5}
    alert_rule_test:
      - {alertname: BanditdStoreDown, eval_time: 3m}
      - alertname: BanditdStoreDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, store: cache}
            exp_annotations:
              summary: An instance cannot reach the cache. Its log has the cause.

  - name: database latency alerts when it stays too high for the timeout
    interval: 1m
    input_series:
      - {series: 'banditd_database_latency_timeout_ratio{instance="a"}', values: 0.9x5 1.5 0.9x20}
      - {series: 'banditd_database_latency_timeout_ratio{instance="b"}', values: 0.9x14 1.5x12}
    alert_rule_test:
      - {alertname: BanditdDatabaseLatency, eval_time: 12m}
      - alertname: BanditdDatabaseLatency
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The database is too far away for BANDITD_CHOOSE_TIMEOUT. Move it closer, or raise the timeout.

  - name: a read-only database alerts, but not during a brief failover
    interval: 1m
    input_series:
      - {series: 'banditd_database_read_only{instance="a"}', values: 0 1 0 0 0 1x5}
    alert_rule_test:
      - {alertname: BanditdDatabaseReadOnly, eval_time: 3m}
      - alertname: BanditdDatabaseReadOnly
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The database refuses writes. Point its host name at the primary, or make it writable.

  - name: repeated cache faults alert, and deadline faults do not
    interval: 1m
    input_series:
      - {series: 'banditd_faults_total{instance="a", kind="cache"}', values: 0x10 0+60x20}
      - {series: 'banditd_faults_total{instance="a", kind="deadline"}', values: 0+1x31}
    alert_rule_test:
      - {alertname: BanditdFaults, eval_time: 15m}
      - alertname: BanditdFaults
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, kind: cache}
            exp_annotations:
              summary: Faults of kind cache keep occurring. The log has the cause.

  - name: 4xx responses do not count as service errors
    interval: 1m
    input_series:
      - {series: 'banditd_requests_total{instance="a", status="200"}', values: 0+1000x30}
      - {series: 'banditd_requests_total{instance="a", status="422"}', values: 0+500x30}
      - {series: 'banditd_requests_total{instance="b", status="503"}', values: 0+1x15 100+100x14}
    alert_rule_test:
      - {alertname: BanditdErrors, eval_time: 15m}
      - alertname: BanditdErrors
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Over 1% of requests fail. See the faults on the service's dashboard.

  - name: the journal alerts while it grows or stays near its limit, and not while it shrinks
    interval: 1m
    input_series:
      - {series: 'banditd_journal_depth{instance="a"}', values: 0x4 90+90x9 900x4 720-180x4}
      - {series: 'banditd_journal_depth{instance="b"}', values: 0x4 90+90x9 900x4 720-180x4}
      - {series: 'banditd_journal_cap{instance="a"}', values: 1000x25}
      - {series: 'banditd_journal_cap{instance="b"}', values: 1000x25}
    alert_rule_test:
      - {alertname: BanditdJournalGrowing, eval_time: 4m}
      - alertname: BanditdJournalGrowing
        eval_time: 10m
        exp_alerts: &growing
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Rewards are queued in Redis. Restore the database connection, and do not flush Redis.
      - {alertname: BanditdJournalGrowing, eval_time: 19m, exp_alerts: *growing}
      - {alertname: BanditdJournalGrowing, eval_time: 22m}
      - {alertname: BanditdJournalNearlyFull, eval_time: 10m}
      - alertname: BanditdJournalNearlyFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Rewards will soon be refused. Restore the database connection, or raise BANDITD_JOURNAL_CAP.

  - name: an unreadable journal entry alerts
    interval: 1m
    input_series:
      - {series: 'banditd_journal_set_aside{instance="a"}', values: 0 0 1}
      - {series: 'banditd_journal_set_aside{instance="b"}', values: 0 0 1}
    alert_rule_test:
      - {alertname: BanditdJournalEntrySetAside, eval_time: 1m}
      - alertname: BanditdJournalEntrySetAside
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A queued reward could not be read, and has not been counted.

  - name: an undelivered notification alerts until it is delivered
    interval: 1m
    input_series:
      - {series: 'banditd_notification_delay_seconds{instance="a"}', values: 0+60x20 0x3}
    alert_rule_test:
      - {alertname: BanditdNotificationsDelayed, eval_time: 10m}
      - alertname: BanditdNotificationsDelayed
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A notification has waited for over 15 minutes. The console's Notifications page has the cause.
      - {alertname: BanditdNotificationsDelayed, eval_time: 23m}

  - name: orphaned rewards alert until they are adopted
    interval: 1m
    input_series:
      - {series: 'banditd_journal_orphaned{instance="a"}', values: 0 50x7 0x3}
    alert_rule_test:
      - {alertname: BanditdJournalOrphaned, eval_time: 3m}
      - alertname: BanditdJournalOrphaned
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Rewards are queued for the database that this one was restored from. If it has been replaced, run banditd adopt-journal.
      - {alertname: BanditdJournalOrphaned, eval_time: 10m}

  - name: old weights alert only while newer evidence is pending
    interval: 1m
    input_series:
      - {series: 'banditd_weights_staleness_seconds{instance="a", experiment="woken"}', values: 0 3600 0x8}
      - {series: 'banditd_weights_staleness_seconds{instance="a", experiment="stuck"}', values: 0+60x10}
      - {series: 'banditd_weights_staleness_seconds{instance="b", experiment="stuck"}', values: 5+60x10}
    alert_rule_test:
      - {alertname: BanditdStaleWeights, eval_time: 1m30s}
      - alertname: BanditdStaleWeights
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, experiment: stuck}
            exp_annotations:
              summary: The weights of stuck lag behind its evidence. Check the log and the CPU.

  - name: each health check has one alert, while its experiment runs
    interval: 1m
    input_series:
      - {series: 'banditd_experiment_info{instance="a", experiment="ids", state="running"}', values: 1x70}
      - {series: 'banditd_experiment_info{instance="b", experiment="ids", state="running"}', values: 1x70}
      - {series: 'banditd_experiment_info{instance="a", experiment="skewed", state="running"}', values: 1x70}
      - {series: 'banditd_experiment_info{instance="a", experiment="silent", state="running"}', values: 1x70}
      - {series: 'banditd_experiment_info{instance="a", experiment="old", state="finished"}', values: 1x70}
      - {series: 'banditd_health_warning{instance="a", experiment="ids", check="unmatched_rewards"}', values: 1x70}
      - {series: 'banditd_health_warning{instance="b", experiment="ids", check="unmatched_rewards"}', values: 1x70}
      - {series: 'banditd_health_warning{instance="a", experiment="skewed", check="count_mismatch"}', values: 1x70}
      - {series: 'banditd_health_warning{instance="a", experiment="silent", check="no_rewards"}', values: 1x70}
      - {series: 'banditd_health_warning{instance="a", experiment="old", check="unmatched_rewards"}', values: 1x70}
      - {series: 'banditd_health_warning{instance="a", experiment="old", check="count_mismatch"}', values: 1x70}
      - {series: 'banditd_health_warning{instance="a", experiment="old", check="no_rewards"}', values: 1x70}
    alert_rule_test:
      - {alertname: BanditdUnmatchedRewards, eval_time: 4m}
      - alertname: BanditdUnmatchedRewards
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, experiment: ids}
            exp_annotations:
              summary: The rewards of ids match no decision. Send choose and reward the same id.
      - {alertname: BanditdCountMismatch, eval_time: 4m}
      - alertname: BanditdCountMismatch
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, experiment: skewed}
            exp_annotations:
              summary: The counts of skewed do not fit its probabilities. Run banditd check.
      - {alertname: BanditdHealthWarning, eval_time: 30m}
      - alertname: BanditdHealthWarning
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: info, experiment: silent, check: no_rewards}
            exp_annotations:
              summary: The check no_rewards fails for silent. The console says what to do.

  - name: a check that could change the result alerts sooner, and silences the winner
    interval: 1m
    input_series:
      - {series: 'banditd_experiment_info{instance="a", experiment="shop", state="running"}', values: 1x70}
      - {series: 'banditd_verdict{instance="a", experiment="shop", state="winner", winner="orange"}', values: 1x70}
      - {series: 'banditd_health_warning{instance="a", experiment="shop", check="rewards_stopped"}', values: 1x70}
      - {series: 'banditd_health_affects_result{instance="a", experiment="shop", check="rewards_stopped"}', values: 1x70}
    alert_rule_test:
      - {alertname: BanditdUnreliableResult, eval_time: 4m}
      - alertname: BanditdUnreliableResult
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, experiment: shop, check: rewards_stopped}
            exp_annotations:
              summary: The check rewards_stopped could change the result of shop. The console says what to do.
      - {alertname: BanditdHealthWarning, eval_time: 65m}
      - {alertname: BanditdWinnerFound, eval_time: 65m}

  - name: webhook failures alert unless most deliveries work
    interval: 1m
    input_series:
      - {series: 'banditd_webhook_events_total{instance="a", source="stripe", outcome="bad_signature"}', values: 0x10 20x80}
      - {series: 'banditd_webhook_events_total{instance="a", source="stripe", outcome="counted"}', values: 0x90}
      - {series: 'banditd_webhook_events_total{instance="a", source="shopify", outcome="bad_signature"}', values: 0x10 20x80}
      - {series: 'banditd_webhook_events_total{instance="a", source="shopify", outcome="counted"}', values: 0+5x90}
    alert_rule_test:
      - {alertname: BanditdWebhookFailures, eval_time: 10m}
      - alertname: BanditdWebhookFailures
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, source: stripe, outcome: bad_signature}
            exp_annotations:
              summary: Most stripe webhook events end as bad_signature. The log has the cause.
      - {alertname: BanditdWebhookFailures, eval_time: 80m}

  - name: a verdict alerts until the experiment is finished, unless a warning could change it
    interval: 1m
    input_series:
      - {series: 'banditd_advice{instance="a", experiment="button", action="wait"}', values: 1x4 stale}
      - {series: 'banditd_advice{instance="a", experiment="button", action="ship", variant="orange"}', values: _x5 1x15}
      - {series: 'banditd_advice{instance="b", experiment="button", action="ship", variant="orange"}', values: _x5 1x15}
      - {series: 'banditd_advice{instance="a", experiment="title", action="keep_control", variant="old"}', values: _x5 1x15}
      - {series: 'banditd_advice{instance="a", experiment="skewed", action="ship", variant="new"}', values: 1x20}
      - {series: 'banditd_health_affects_result{instance="a", experiment="skewed", check="count_mismatch"}', values: 1x20}
      - {series: 'banditd_experiment_info{instance="a", experiment="button", state="finished"}', values: _x12 1x8}
      - {series: 'banditd_experiment_info{instance="a", experiment="title", state="finished"}', values: _x12 1x8}
    alert_rule_test:
      - {alertname: BanditdVerdictReached, eval_time: 4m}
      - alertname: BanditdVerdictReached
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: info, experiment: button, action: ship, variant: orange}
            exp_annotations:
              summary: The advice for button is to ship orange. Finish it to serve that to everyone.
          - exp_labels: {severity: info, experiment: title, action: keep_control, variant: old}
            exp_annotations:
              summary: The advice for title is to keep the control, old. Finish it to serve that to everyone.
      - {alertname: BanditdVerdictReached, eval_time: 13m}

  - name: a winner alerts until the experiment is finished
    interval: 1m
    input_series:
      - {series: 'banditd_verdict{instance="a", experiment="button", state="collecting"}', values: 1x6 stale}
      - {series: 'banditd_verdict{instance="a", experiment="button", state="winner", winner="orange"}', values: _x7 1x20}
      - {series: 'banditd_verdict{instance="b", experiment="button", state="winner", winner="orange"}', values: _x7 1x20}
      - {series: 'banditd_verdict{instance="a", experiment="tie", state="equivalent"}', values: 1x27}
      - {series: 'banditd_experiment_info{instance="a", experiment="button", state="running"}', values: 1x19 stale}
      - {series: 'banditd_experiment_info{instance="a", experiment="button", state="finished"}', values: _x20 1x7}
    alert_rule_test:
      - {alertname: BanditdWinnerFound, eval_time: 6m}
      - alertname: BanditdWinnerFound
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: info, experiment: button, winner: orange}
            exp_annotations:
              summary: The winner of button is orange. Finish it to serve that to everyone.
      - {alertname: BanditdWinnerFound, eval_time: 21m}

  - name: a suspended variant alerts until it is resumed or the experiment is finished
    interval: 1m
    input_series:
      - {series: 'banditd_variant_suspended{instance="a", experiment="button", variant="orange"}', values: _x3 1x4 stale}
      - {series: 'banditd_variant_suspended{instance="b", experiment="button", variant="orange"}', values: _x3 1x4 stale}
      - {series: 'banditd_variant_suspended{instance="a", experiment="title", variant="new"}', values: 1x12}
      - {series: 'banditd_experiment_info{instance="a", experiment="title", state="finished"}', values: 1x12}
    alert_rule_test:
      - {alertname: BanditdGuardrailBreached, eval_time: 2m}
      - alertname: BanditdGuardrailBreached
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, experiment: button, variant: orange}
            exp_annotations:
              summary: In button, orange has breached a guardrail and is suspended. Retire or resume it.
      - {alertname: BanditdGuardrailBreached, eval_time: 10m}
