"""The state that a checkpoint holds: tracked objects, random generators and gradients."""
