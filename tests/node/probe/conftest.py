from rigs.probing import driver, nvml, probing

__all__ = ["driver", "nvml", "probing"]
