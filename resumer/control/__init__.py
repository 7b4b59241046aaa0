"""What the commands do: submit, pause, verify and the rest, without parsing or printing."""
