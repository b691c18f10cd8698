# role-pod.yaml adds what the three have in common. Encoders need no Service: they announce their addresses.
apiVersion: apps/v1
kind: Deployment
metadata: {name: intarsia-worker}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
    spec:
      containers:
        - name: intarsia
          args: [worker]
          resources:
            requests: {cpu: 2, memory: 4Gi}
            limits: {cpu: 2}  # also sets the number of compute threads
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: intarsia-vision}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: vision}
  template:
    metadata:
      labels: {app.kubernetes.io/component: vision}
    spec:
      containers:
        - name: intarsia
          args: [vision]
          resources:
            requests: {cpu: 2, memory: 4Gi}
            limits: {cpu: 2}  # also sets the number of compute threads
          ports: [{name: grpc, containerPort: 50051}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: intarsia-gateway}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/component: gateway}
    spec:
      containers:
        - name: intarsia
          args: [gateway]
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          ports: [{name: http, containerPort: 8000}]
          # Not /readyz: with no worker, a gateway still serves results and explains its 503.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # until the Service has stopped sending connections
---
apiVersion: v1
kind: Service
metadata: {name: intarsia-gateway}
spec:
  selector: {app.kubernetes.io/component: gateway}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: intarsia}
spec:
  maxUnavailable: 25%
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [gateway, vision, worker]}
