# It needs the tensorboard and wandb packages. Remove WANDB_MODE to log to the service.
script: with_trackers.py
env: {WANDB_MODE: offline}
