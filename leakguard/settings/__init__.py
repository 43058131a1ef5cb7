"""The settings that every entry point takes."""

from leakguard.settings.record import Settings, SettingsError
from leakguard.settings.sources import CarriedSettings, load_settings

__all__ = ["CarriedSettings", "Settings", "SettingsError", "load_settings"]
