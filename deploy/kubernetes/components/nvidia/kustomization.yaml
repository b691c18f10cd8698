# One GPU for each worker and each encoder.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: intarsia-(worker|vision)}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: worker-and-vision}
      spec:
        strategy:
          rollingUpdate: {maxUnavailable: 1}  # there may be no spare GPU for a new pod
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: intarsia
                image: intarsia:nvidia
                env:
                  - {name: INTARSIA_DEVICE, value: cuda}
                  - {name: INTARSIA_ENCODER_RESERVE, value: "0"}
                resources:
                  requests: {cpu: 4, memory: 16Gi}
                  limits: {cpu: 4, nvidia.com/gpu: 1}
