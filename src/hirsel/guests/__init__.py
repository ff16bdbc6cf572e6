"""KVM guests, through libvirt."""
