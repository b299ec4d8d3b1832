apiVersion: v2
name: kvferry
description: Disaggregated LLM serving on KubeRay, with separate pools of prefill and decode workers
type: application
version: 0.2.0
appVersion: 0.2.0
