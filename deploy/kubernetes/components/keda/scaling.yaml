# The addresses name the namespace `intarsia`. The tag in each key is the model's:
#   printf %s "$INTARSIA_MODEL" | sha256sum | cut -c1-12
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: intarsia-worker}
spec:
  scaleTargetRef: {name: intarsia-worker}
  minReplicaCount: 1  # a gateway refuses a model that has no worker
  maxReplicaCount: 16
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 60}]
  triggers:
    - type: redis-streams
      metadata:
        address: intarsia-queue.intarsia.svc:6379
        stream: intarsia:1:{52156072fa31}:ready:live
        streamLength: "8"
      authenticationRef: {name: intarsia-queue}
    - type: redis-streams
      metadata:
        address: intarsia-queue.intarsia.svc:6379
        stream: intarsia:1:{52156072fa31}:ready:batch
        streamLength: "64"
      authenticationRef: {name: intarsia-queue}
    # Workers that just keep up leave the streams empty. Unfinished jobs, running or not, keep them on.
    - type: redis
      metadata:
        address: intarsia-queue.intarsia.svc:6379
        listName: intarsia:1:{52156072fa31}:open:live
        listLength: "48"
      authenticationRef: {name: intarsia-queue}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata: {name: intarsia-queue}
spec:
  secretTargetRef: [{parameter: password, name: intarsia, key: REDIS_PASSWORD}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: intarsia-keda}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: intarsia, app.kubernetes.io/component: queue}
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: keda}
