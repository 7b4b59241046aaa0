"""What a rank tells the outside: its log, progress, findings and metrics."""
