# This patch lets the DaemonSet read MIG cards and make instances on them:
#   kubectl patch daemonset hirsel-device-plugin --namespace kube-system --patch-file deploy/mig-patch.yaml
spec:
  template:
    spec:
      containers:
        - name: plugin
          env:
            - {name: NVIDIA_MIG_CONFIG_DEVICES, value: all}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
          # With --cdi, the plugin reads the node's CDI files, to see which instances they list.
          volumeMounts:
            - {name: static-cdi, mountPath: /etc/cdi, readOnly: true}
            - {name: dynamic-cdi, mountPath: /var/run/cdi, readOnly: true}
          securityContext:
            # NVIDIA's container toolkit 1.18.0 to 1.20.0 ignores those variables by default, but a privileged
            # container has every device. With any other release, remove the next line.
            privileged: true
            allowPrivilegeEscalation: true  # Kubernetes requires this of a privileged container
            capabilities:
              add: [SYS_ADMIN, SYS_PTRACE, DAC_READ_SEARCH]
      volumes:
        - name: static-cdi
          hostPath: {path: /etc/cdi, type: DirectoryOrCreate}
        - name: dynamic-cdi
          hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
