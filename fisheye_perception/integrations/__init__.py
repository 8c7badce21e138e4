"""Outputs to building automation systems: MQTT with Home Assistant, and BACnet/IP."""
