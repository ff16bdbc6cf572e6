__version__ = "2.13.0+standin"
cuda = "13.0"
