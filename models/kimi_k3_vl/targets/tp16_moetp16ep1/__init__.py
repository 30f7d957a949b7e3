"""16 ranks; each holds a sixteenth of the width of every expert."""

ORIGINAL = "tp16_moetp4ep4"
