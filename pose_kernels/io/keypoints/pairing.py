"""Pairing of a calibration's cameras with keypoint sources, by name."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from ..files import InputError, natural_sort_key
from .detections import KeypointSource

_Tokens = tuple[int | str, ...]
_Pairs = dict[str, KeypointSource]  # by camera name


def pair_sources(
    path: Path, cameras: list[str], sources: list[KeypointSource], views: list[str] | None
) -> tuple[_Pairs, list[str]]:
    """Return the source of each camera in `views` (default: all that have one), and notes."""
    pairs, ambiguous_sources = _match_by_name(cameras, sources)
    notes = []
    unpaired = [camera for camera in cameras if camera not in pairs]
    available = format_name_list(source.path.name for source in sources)
    for camera in views or cameras:
        if camera in unpaired and camera in ambiguous_sources:
            matches = format_name_list(source.path.name for source in ambiguous_sources[camera])
            raise InputError(f"{path}: camera {camera!r} matches several sources: {matches}")
    claimed = [*pairs.values(), *(s for c in unpaired for s in ambiguous_sources.get(c, ()))]
    unused = [source for source in sources if source not in claimed]
    # Unmatched names on both sides suggest different numberings, which invalidates every pair.
    if unpaired and unused and (len(pairs) < 2 or any(re.search(r"\d", s.name) for s in unused)):
        if len(cameras) != len(sources) or (pairs and not _is_off_by_one(cameras, sources)):
            cause = f"no keypoints match camera {unpaired[0]!r} by name or number"
            raise InputError(f"{path}: {cause}, among {available}")
        pairs, unused, unpaired = _pair_in_order(cameras, sources), [], []
        notes.append("The cameras and keypoints are named differently, so they are paired in order")
    if missing := [camera for camera in views or () if camera in unpaired]:
        raise InputError(f"{path}: no keypoints for camera {missing[0]!r}, among {available}")
    if unused:
        notes.append(f"Skipped, without a camera: {format_name_list(s.path.name for s in unused)}")
    if unpaired and not views:
        notes.append(f"Skipped cameras without keypoints: {format_name_list(unpaired)}")
    return {camera: pairs[camera] for camera in views or cameras if camera in pairs}, notes


def _match_by_name(
    cameras: list[str], sources: list[KeypointSource]
) -> tuple[_Pairs, dict[str, list[KeypointSource]]]:
    """Return the unambiguous pairs, and the candidates of each camera that has several."""
    names = [source.name for source in sources]
    tokens = {name: _tokenize_name(name) for name in (*cameras, *names)}
    camera_ids, source_ids = _extract_camera_ids(cameras), _extract_camera_ids(names)
    contained = {n: [c for c in cameras if _contains_run(tokens[n], tokens[c])] for n in names}

    def is_longest_contained(camera: str, name: str) -> bool:
        """For example, take1_left_back matches the camera left_back, and not left."""
        others = (tokens[other] for other in contained[name] if tokens[other] != tokens[camera])
        is_shadowed = (_contains_run(other, tokens[camera]) for other in others)
        return camera in contained[name] and not any(is_shadowed)

    rules: list[Callable[[str, str], bool]] = [
        lambda camera, name: fold_case(camera) == fold_case(name),
        is_longest_contained,
        lambda camera, name: camera_ids[camera] == source_ids[name],
    ]
    pairs: _Pairs = {}
    ambiguous_sources: dict[str, list[KeypointSource]] = {}
    for rule in rules:
        unused = [source for source in sources if source not in pairs.values()]
        candidates = {camera: [s for s in unused if rule(camera, s.name)] for camera in cameras}
        claims = [source for matches in candidates.values() for source in matches]
        for camera, matches in candidates.items():
            if camera not in pairs and matches and all(claims.count(s) == 1 for s in matches):
                if len(matches) == 1:
                    pairs[camera] = matches[0]
                else:
                    ambiguous_sources[camera] = matches
    return pairs, ambiguous_sources


def _pair_in_order(cameras: list[str], sources: list[KeypointSource]) -> _Pairs:
    if all(re.search(r"\d", camera) for camera in cameras):
        cameras = sorted(cameras, key=natural_sort_key)
    sources = sorted(sources, key=lambda source: natural_sort_key(source.name))
    return dict(zip(cameras, sources, strict=True))


def _is_off_by_one(cameras: list[str], sources: list[KeypointSource]) -> bool:
    """Whether one side is numbered from 0 and the other from 1."""
    ids = [set(_extract_camera_ids(x).values()) for x in (cameras, [s.name for s in sources])]
    return set(range(len(cameras))) in ids and set(range(1, len(cameras) + 1)) in ids


def fold_case(name: str) -> str:
    # macOS stores file names with accents as separate combining characters.
    return unicodedata.normalize("NFKC", name).casefold()


def _tokenize_name(name: str) -> _Tokens:
    """Return, for example, ("vid", "cam", "a", 2) for vid-camA_02."""
    spaced = fold_case(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return tuple(int(w) if w.isdecimal() else w for w in re.findall(r"\d+|[^\W\d_]+", spaced))


def _contains_run(tokens: _Tokens, run: _Tokens) -> bool:
    return bool(run) and any(tokens[i : i + len(run)] == run for i in range(len(tokens)))


def _extract_camera_ids(names: Sequence[str]) -> dict[str, int | _Tokens]:
    """Strip the common prefix and suffix. The id is the rest's last number, or else its tokens."""
    tokenized = list(map(_tokenize_name, names))
    prefix_length = _count_common_prefix(tokenized)
    suffix_length = _count_common_prefix([tokens[prefix_length:][::-1] for tokens in tokenized])
    ids: dict[str, int | _Tokens] = {}
    for name, tokens in zip(names, tokenized, strict=True):
        rest = tokens[prefix_length : len(tokens) - suffix_length] or tokens
        ids[name] = next((token for token in reversed(rest) if isinstance(token, int)), rest)
    return ids


def _count_common_prefix(names: list[_Tokens]) -> int:
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*names, strict=False))))


def format_name_list(names: Iterable[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `names`, and count the remainder."""
    names = list(names)
    remainder = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + remainder
