"""The lens model, which only the keys reveal: a fisheye's coefficients resemble a pinhole's."""

import re
from collections.abc import Mapping
from typing import Any

_MODEL_KEYS = {
    *("distortionmodel", "distortiontype", "cameramodel", "lensmodel", "modeltype", "model")
}
_FALSE_VALUES = {"0", "0.", "0.0", "false", "no", "off", "none", "null"}
_TRUE_VALUES = {"1", "1.", "1.0", "true", "yes", "on"}
_PINHOLE_MODELS = {
    *("", "0", "none", "null"),
    *("pinhole", "perspective", "standard", "opencv", "fullopencv", "plumbbob"),
    *("rationalpolynomial", "radtan", "radialtangential", "brownconrady"),
}
# The names of cv2.fisheye's model.
_FISHEYE_MODELS = {
    *("fisheye", "opencvfisheye", "equi", "equidistant", "pinholeequi"),
    *("kannalabrandt", "kannalabrandt4", "kannalabrandt8", "kb4"),
}


def select_lens_keys(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items that describe a lens model, such as a file's defaults for its cameras."""
    return {
        key: value
        for key, value in entry.items()
        if re.fullmatch(r"xi|(is|use)?fisheye(model|lens)?", _normalize(key))
        or _normalize(key) in _MODEL_KEYS
    }


def is_fisheye(entry: Mapping[str, Any]) -> bool:
    """Whether `entry` declares OpenCV's fisheye model. Models other than its two raise."""
    result = False
    for key, value in entry.items():
        if (name := _normalize(key)) == "xi":
            raise ValueError("the lens model omnidirectional is not supported")
        if "fisheye" in name:
            if (flag := str(value).lower()) not in _TRUE_VALUES | _FALSE_VALUES:
                raise ValueError(f"{key} must be true or false, got {value!r:.40}")
            result |= flag in _TRUE_VALUES
        elif name in _MODEL_KEYS:
            model = _normalize(value)
            result |= model in _FISHEYE_MODELS
            # A bare "model" key may be the manufacturer's product name.
            is_lens = name != "model" or re.search("fisheye|equi|kannala", model)
            if is_lens and model not in _PINHOLE_MODELS | _FISHEYE_MODELS:
                raise ValueError(f"the lens model {value!s:.40} is not supported")
    return result


def _normalize(value: Any) -> str:
    return re.sub(r"[\W_]", "", str(value).lower())
