"""False-alarm and detection rates of the rig check, on simulated recordings."""
