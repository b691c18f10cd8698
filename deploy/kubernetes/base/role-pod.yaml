apiVersion: apps/v1
kind: Deployment
metadata: {name: every-role}
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 50  # preStop, --drain-seconds, and the hand-over of what is left
      enableServiceLinks: false  # their INTARSIA_* variables would be read as settings
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: intarsia
          image: intarsia:cpu
          envFrom:
            - configMapRef: {name: intarsia}
            - secretRef: {name: intarsia}
          env:
            - {name: INTARSIA_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@intarsia-queue:6379"}
            - {name: INTARSIA_CACHE_URL, value: "redis://:$(REDIS_PASSWORD)@intarsia-cache:6379"}
            - name: INTARSIA_ADVERTISE_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          startupProbe:
            exec:
              command: [sh, -c, find "$INTARSIA_HEALTH_FILE" -mmin -1 | grep -q .]
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1800  # an hour, since a new pod downloads and builds
          livenessProbe:
            exec:
              command: [sh, -c, find "$INTARSIA_HEALTH_FILE" -mmin -1 | grep -q .]
            periodSeconds: 20
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
