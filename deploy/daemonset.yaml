apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hirsel-device-plugin
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hirsel-device-plugin
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hirsel-device-plugin
    spec:
      # NVIDIA's runtime puts the driver in the container. Remove this line if the cluster has no such
      # class, and that runtime is the nodes' default.
      runtimeClassName: nvidia
      # The home is kept by host name, which must therefore outlast the pod.
      hostname: hirsel
      # With the two capabilities below, this tells which pod a process on a card belongs to.
      # Without all three, everything works but the report of pods that overrun their share.
      hostPID: true
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      enableServiceLinks: false
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: plugin
          image: hirsel:latest  # where you have pushed it
          imagePullPolicy: IfNotPresent
          args: ["kube-plugin", "--offer", "gpu=all"]
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          resources:
            requests: {cpu: 50m, memory: 256Mi}
          securityContext:
            runAsUser: 0  # the kubelet's folders are root's
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              add: [SYS_PTRACE, DAC_READ_SEARCH]
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: home, mountPath: /var/lib/hirsel}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: pod-resources
          hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}
        - name: home
          hostPath: {path: /var/lib/hirsel, type: DirectoryOrCreate}
        - name: tmp
          emptyDir: {}
