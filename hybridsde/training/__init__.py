"""Training in Lightning."""

CHECKPOINT = "checkpoint.ckpt"
