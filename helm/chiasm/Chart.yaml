apiVersion: v2
name: chiasm
description: A server for vision-language models, as a gateway, an LLM service and vision encoders.
type: application
version: 0.1.0
appVersion: 0.1.0
# For the pod-index label, which numbers a replica's nodes.
kubeVersion: ">=1.28.0-0"
