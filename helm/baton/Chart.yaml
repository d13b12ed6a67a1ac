apiVersion: v2
name: baton
description: Serve language models with prefill and decode on separate nodes
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
