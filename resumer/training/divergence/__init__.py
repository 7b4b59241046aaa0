"""Notice that a run has diverged, before any checkpoint holds that. The next attempt then replays the steps."""
