"""The kernel's own sample mdev drivers, built for the kernel of `guest_kernel`.

`python3 -m tests.rigs.mdev_samples` builds them once. It downloads that kernel's headers and source, which
are 200 MB, and installs nothing. It needs gcc and make.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

from . import guest_kernel

FOLDER = guest_kernel.KERNEL / "samples"
MODULES = [FOLDER / "mtty.ko", FOLDER / "mdpy.ko"]
MISSING = "needs the kernel's sample drivers, which `python3 -m tests.rigs.mdev_samples` builds"


def is_available():
    return guest_kernel.is_available() and all(module.exists() for module in MODULES)


def build():
    guest_kernel.fetch()
    release = guest_kernel.version()
    base, series = release.removesuffix("-amd64"), ".".join(release.split(".")[:2])
    packages = [f"linux-headers-{release}", f"linux-headers-{base}-common", f"linux-kbuild-{base}"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o777)  # apt downloads as a user of its own

        def run(*words):
            subprocess.run(words, cwd=folder, check=True)

        run("apt-get", "download", "-qq", *packages, f"linux-source-{series}")
        for package in folder.glob("*.deb"):
            run("dpkg", "-x", package, ".")
        samples = f"linux-source-{series}/samples/vfio-mdev"
        run("tar", "-xf", f"usr/src/linux-source-{series}.tar.xz", "--occurrence", samples)
        headers = folder / f"usr/src/linux-headers-{release}"
        makefile = headers / "Makefile"
        makefile.write_text(makefile.read_text().replace("/usr/src", f"{folder}/usr/src"))
        options = ("CONFIG_SAMPLE_VFIO_MDEV_MTTY=m", "CONFIG_SAMPLE_VFIO_MDEV_MDPY=m")
        run("make", "-C", headers, f"M={folder / samples}", *options, "CONFIG_DEBUG_INFO_BTF_MODULES=")
        FOLDER.mkdir(exist_ok=True)
        for module in MODULES:
            shutil.copy(folder / samples / module.name, module)


if __name__ == "__main__":
    build()
