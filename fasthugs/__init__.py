__version__ = "0.2.0"

from fasthugs.released import finder as _finder

_finder.install()
