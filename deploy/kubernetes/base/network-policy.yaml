# Only the gateway takes connections from outside the stack.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: intarsia}
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [intarsia]}
      - {key: app.kubernetes.io/component, operator: NotIn, values: [gateway]}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: intarsia}
