"""A trainer's model, whose logprobs are the server's bit for bit. docs/training.md says how to use it."""

from seriatim.cluster.trainer import Model

__all__ = ["Model"]
