"""Kubernetes manifests, built as data. `target` has what `lws`, `dynamo` and `llm_d` share."""
