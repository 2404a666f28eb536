"""Pretrained models as backbones. Nothing here reaches a hub, or imports `transformers` early."""
