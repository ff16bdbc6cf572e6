"""Real Apptainer and Podman on a test host, with a registry on that host's own loopback.

    registry = Registry(folder)
    registry.push("tools:1", {"/version": "one"})
    equip(host, registry)
    home.hirsel("run", "--image", f"{ADDRESS}/tools:1", "cat", "/version")

A test host has no route out, and every image is named in full, so no public registry is ever asked.
"""

import base64
import contextlib
import gzip
import hashlib
import io
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

from rigs.needs import need
from rigs.pools import eventually

ADDRESS, LOCKED_ADDRESS = "127.0.0.1:5055", "127.0.0.1:5056"
"""The second serves the same images, but only to `LOGIN`."""
LOGIN = ("alice", "wonder")
APPTAINER = Path("/opt/hirsel-apptainer/bin")
_BUSYBOX = "/bin/busybox"
_HTPASSWD = "alice:$2b$04$jdj5BdeEKEVwVfUKO1Ish.H4p7tpQbqMHzg.mUav9yAmnAKlsHIXG\n"
_MANIFEST = "application/vnd.oci.image.manifest.v1+json"


def need_runtimes():
    tools = ("podman", "crun", "catatonit", "newuidmap", "docker-registry", "unsquashfs", _BUSYBOX)
    missing = [tool for tool in (*tools, str(APPTAINER / "apptainer")) if not shutil.which(tool)]
    need(not missing, f"needs {', '.join(missing)}, which .ci/run installs")


def path_with(runtime, rest):
    """A PATH on which Hirsel chooses this runtime. Podman is on every one, and Apptainer goes first."""
    return f"{rest}:{APPTAINER}" if runtime == "apptainer" else rest


def layer(files):
    """BusyBox and these files, as a tar archive."""
    applets = subprocess.run([_BUSYBOX, "--list"], capture_output=True, text=True, check=True).stdout.split()
    contents = {"/bin/busybox": Path(_BUSYBOX).read_bytes(), "/etc/passwd": b"root:x:0:0::/root:/bin/sh\n"}
    contents |= {"/etc/group": b"root:x:0:\n"} | {path: text.encode() for path, text in files.items()}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:

        def add(name, data=b"", **fields):
            entry = tarfile.TarInfo(name.lstrip("/"))
            for field, value in ({"mode": 0o755, "size": len(data)} | fields).items():
                setattr(entry, field, value)
            archive.addfile(entry, io.BytesIO(data))

        for folder in ("bin", "etc", "root", "tmp", "var", "var/tmp", "proc", "sys", "dev"):
            add(folder, type=tarfile.DIRTYPE)
        for path, data in contents.items():
            add(path, data)
        for applet in set(applets) - {"busybox"}:
            add(f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
    return buffer.getvalue()


def unpack(folder, files):
    """Make an image that is a folder."""
    folder.mkdir()
    subprocess.run(["tar", "-x", "--no-same-owner", "-C", folder], input=layer(files), check=True)
    return folder


class Registry:
    """The files of Debian's `docker-registry`, which each host serves on its own loopback."""

    def __init__(self, folder):
        need_runtimes()
        self.folder, self._top = folder, folder / "docker/registry/v2"
        folder.mkdir()

    def push(self, reference, files):
        """Store an image, and return its digest. Its own settings are ones that Hirsel must get past."""
        name, tag = reference.split(":")
        archive = layer(files)
        settings = {
            "Env": ["PATH=/bin", "FROM_IMAGE=yes", "CUDA_VISIBLE_DEVICES=all"],
            "Entrypoint": ["/bin/false"],
            "User": "1234",
        }
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
            "os": "linux",
            "config": settings,
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(archive).hexdigest()}"]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": _MANIFEST,
            "config": self._blob(name, json.dumps(config).encode(), "config.v1+json"),
            "layers": [self._blob(name, gzip.compress(archive, 1, mtime=0), "layer.v1.tar+gzip")],
        }
        digest = self._blob(name, json.dumps(manifest).encode(), "")["digest"]
        self._link(f"{name}/_manifests/revisions/{digest.replace(':', '/')}", digest)
        self._link(f"{name}/_manifests/tags/{tag}/current", digest)
        return digest

    def blob_path(self, digest):
        return self._top / f"blobs/sha256/{digest[7:9]}/{digest[7:]}/data"

    def layer_of(self, digest):
        return json.loads(self.blob_path(digest).read_text())["layers"][0]["digest"]

    def _blob(self, name, data, kind):
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        self.blob_path(digest).parent.mkdir(parents=True, exist_ok=True)
        self.blob_path(digest).write_bytes(data)
        self._link(f"{name}/_layers/{digest.replace(':', '/')}", digest)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": len(data)}

    def _link(self, folder, digest):
        (path := self._top / "repositories" / folder).mkdir(parents=True, exist_ok=True)
        (path / "link").write_text(digest)

    def serve(self, host, address=ADDRESS):
        config = {"version": "0.1", "http": {"addr": address}}
        config["storage"] = {"filesystem": {"rootdirectory": str(self.folder)}}
        if address == LOCKED_ADDRESS:
            (self.folder / "htpasswd").write_text(_HTPASSWD)
            config["auth"] = {"htpasswd": {"realm": "test", "path": str(self.folder / "htpasswd")}}
        stem = self.folder / f"{host.name}-{address[-4:]}"
        stem.with_suffix(".yml").write_text(json.dumps(config))
        host.run("sh", "-c", 'docker-registry serve "$0.yml" >"$0.log" 2>&1 </dev/null &', stem)
        eventually(lambda: int(address[-4:]) in host.listening_ports())

    def downloads(self, host, digest):
        """How often this host has fetched the image's layer."""
        lines = (self.folder / f"{host.name}-{ADDRESS[-4:]}.log").read_text().splitlines()
        return sum('"GET /v2/' in line and f"/blobs/{self.layer_of(digest)} HTTP" in line for line in lines)


def auth_file(address, user, password):
    """What `podman login` or `docker login` writes."""
    return json.dumps(
        {"auths": {address: {"auth": base64.b64encode(f"{user}:{password}".encode()).decode()}}}
    )


def in_containers(host):
    """The processes of this host that run a program of the test's images."""
    found = []
    for pid in host.pids():
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/exe").endswith(_BUSYBOX):
                found.append(pid)
    return found


def equip(host, registry):
    """Make a host like a workstation on which users can run containers. Nothing outside it changes."""
    script = """
        set -e
        mount -n -t tmpfs -o mode=755 private "$0"
        mknod -m 666 "$0/fuse" c 10 229
        mount -n --bind "$0/fuse" /dev/fuse
        mount -n -t tmpfs -o mode=1777 private /dev/shm
        mount -n -t tmpfs -o mode=1777 private /var/tmp
        for folder in /run /var/lib; do
            grep -q "^private $folder " /proc/mounts || mount -n -t tmpfs -o mode=755 private $folder
        done
        for uid in 61001 61002 61003; do install -d -m 700 -o $uid -g $uid /run/user/$uid; done
        printf 'alice:200000:65536\nbob:300000:65536\n' > "$0/subids"
        mount -n --bind "$0/subids" /etc/subuid
        mount -n --bind "$0/subids" /etc/subgid
        mount -n -t tmpfs -o mode=755 private /etc/containers
        echo '{"default": [{"type": "insecureAcceptAnything"}]}' > /etc/containers/policy.json
        printf '[storage]\ndriver = "overlay"\nrunroot = "/run/containers"\ngraphroot = "%s"\n' \\
            /var/lib/containers > /etc/containers/storage.conf
        # crun refuses hybrid cgroups.
        if [ -d /sys/fs/cgroup/unified ]; then mount -n --bind /sys/fs/cgroup/unified /sys/fs/cgroup; fi
    """
    (private := host.tmp / "private").mkdir()
    host.run("sh", "-c", script, private)
    registry.serve(host)
