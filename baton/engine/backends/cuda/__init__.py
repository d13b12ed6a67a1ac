"""An NVIDIA GPU's streams, KV pool and step layout. What needs Triton is in `triton`."""

from baton.engine.backends.cuda._cache import DeviceCache
from baton.engine.backends.cuda._device import Device, is_out_of_memory, open_device
from baton.engine.backends.cuda._layout import Tiling
from baton.engine.backends.cuda._states import DeviceStates

__all__ = ["Device", "DeviceCache", "DeviceStates", "Tiling", "is_out_of_memory", "open_device"]
