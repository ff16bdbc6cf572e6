"""This package reads and changes KVM guests, through libvirt."""
