"""How close blockpredict comes to the limits of device, storage and scale."""
