# redis-pod.yaml adds what the two have in common.
apiVersion: v1
kind: Service
metadata: {name: intarsia-queue}
spec:
  selector: {app.kubernetes.io/component: queue}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: intarsia-queue}
spec:
  serviceName: intarsia-queue
  selector:
    matchLabels: {app.kubernetes.io/component: queue}
  template:
    metadata:
      labels: {app.kubernetes.io/component: queue}
    spec:
      containers:
        - name: redis
          env: [{name: ROLE, value: queue}, {name: START, value: sh /config/queue.sh}]
          resources:
            requests: {cpu: 500m, memory: 5Gi}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata: {name: intarsia-cache}
spec:
  selector: {app.kubernetes.io/component: cache}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: intarsia-cache}
spec:
  serviceName: intarsia-cache
  selector:
    matchLabels: {app.kubernetes.io/component: cache}
  template:
    metadata:
      labels: {app.kubernetes.io/component: cache}
    spec:
      containers:
        - name: redis
          env: [{name: ROLE, value: cache}, {name: START, value: redis-server -}]
          resources:
            requests: {cpu: 500m, memory: 4Gi}
      volumes: [{name: data, emptyDir: {}}]
