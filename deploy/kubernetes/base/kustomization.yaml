# Needs a Secret named `intarsia` with REDIS_PASSWORD, INTARSIA_GRPC_TOKEN and INTARSIA_API_KEY.
# See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [redis.yaml, roles.yaml, network-policy.yaml]
labels:
  - pairs: {app.kubernetes.io/name: intarsia}
    includeSelectors: true
patches:
  - {path: role-pod.yaml, target: {kind: Deployment}}
  - {path: redis-pod.yaml, target: {kind: StatefulSet}}
configMapGenerator:
  - name: intarsia
    literals:
      - INTARSIA_MODEL=HuggingFaceTB/SmolVLM-256M-Instruct
      - INTARSIA_DRAIN_SECONDS=30
  - name: intarsia-redis
    files: [queue.conf, queue.sh, cache.conf]
