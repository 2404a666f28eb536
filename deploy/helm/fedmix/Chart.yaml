apiVersion: v2
name: fedmix
description: A fedmix coordinator with a volume, and workers with a GPU each
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.26.0-0"
