"""From a loader to the devices."""
