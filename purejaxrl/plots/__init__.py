"""Figures and animations from plain data. None needs a display, and matplotlib loads on use."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
