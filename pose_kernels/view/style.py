"""Colors and line widths, shared by the images and the page."""

# Indexed cyclically by track id. The first few differ most, also with red-green color blindness.
TRACK_COLORS = (
    *("#1f6fd0", "#e8710a", "#12966b", "#c53a9a", "#7a52cc"),
    *("#b8960c", "#0fa3c2", "#d03434", "#6b8e23", "#8c5a3c"),
)
COLORS = {
    "background": "#ffffff",
    "floor": "#f3f4f6",
    "tile": "#e8eaee",
    "shadow": "#d0d4db",
    "pole": "#b9bec7",
    "camera": "#4b5361",
    "text": "#2b303a",
}
LEFT_TINT, HEAD_TINT, INFERRED_TINT = 0.4, 0.55, 0.75  # the fraction of white in a track's color
LIMB_WIDTH = 0.022  # in body sizes
HEAD_WIDTH = 5.0  # in limb widths
LABEL_OFFSET = HEAD_WIDTH * LIMB_WIDTH / 2  # above the highest joint, in body sizes
