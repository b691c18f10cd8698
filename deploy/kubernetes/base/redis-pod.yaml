apiVersion: apps/v1
kind: StatefulSet
metadata: {name: every-redis}
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 120  # for the queue to rewrite its files
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:8-alpine
          # Standard input keeps the password out of the arguments.
          command:
            - sh
            - -c
            - |
              exec $START <<END
              include /config/$ROLE.conf
              port 6379
              dir /data
              requirepass "$REDISCLI_AUTH"
              END
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: intarsia, key: REDIS_PASSWORD}
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe:
            exec:
              command: [sh, -c, redis-cli -p 6379 ping | grep -q PONG]
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: redis}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /config}
      volumes:
        - name: config
          configMap: {name: intarsia-redis}
