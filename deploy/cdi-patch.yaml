# With --cdi, this patch lets the DaemonSet have the node's nvidia-ctk list new MIG instances. Apply it after
# mig-patch.yaml:
#   kubectl patch daemonset hirsel-device-plugin --namespace kube-system --patch-file deploy/cdi-patch.yaml
spec:
  template:
    spec:
      containers:
        - name: plugin
          env:
            - {name: NODE_ROOT, value: /node}
            # Where the GPU Operator installs the driver, add this line.
            # - {name: NVIDIA_CTK_DRIVER_ROOT, value: /run/nvidia/driver}
          volumeMounts:
            - {name: node-root, mountPath: /node, readOnly: true, mountPropagation: HostToContainer}
            - {name: dynamic-cdi, mountPath: /node/run/cdi}
          securityContext:
            capabilities:
              add: [SYS_ADMIN, SYS_CHROOT, SYS_PTRACE, DAC_READ_SEARCH]
      volumes:
        - name: node-root
          hostPath: {path: /, type: Directory}
