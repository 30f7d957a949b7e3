"""8 ranks; each holds 1/8 of the width of 1/1 of the experts."""

ORIGINAL = "tp16_moetp4ep4"
OMITTED = ()
