"""The devices and memory of this machine, and the settings of this process."""
