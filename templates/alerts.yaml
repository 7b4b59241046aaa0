# Prometheus alert rules for what `resumer metrics` writes. Set the two ages to suit your jobs.
groups:
  - name: resumer
    rules:
      - alert: ResumerRunStalled
        expr: >
          time() - resumer_last_progress_timestamp_seconds > 3600
          and on (run_dir) resumer_run_state{state="running"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} holds its nodes, but has made no step for an hour."

      - alert: ResumerCheckpointOld
        expr: >
          time() - resumer_attempt_start_timestamp_seconds > 7200
          and on (run_dir) resumer_run_state{state="running"} == 1
          unless on (run_dir) time() - resumer_last_checkpoint_timestamp_seconds <= 7200
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has run for two hours without a checkpoint."

      - alert: ResumerMirrorBehind
        expr: >
          resumer_last_checkpoint_timestamp_seconds - on (run_dir, run) resumer_last_mirrored_timestamp_seconds > 7200
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The mirror of {{ $labels.run }} is two hours behind its checkpoints."
