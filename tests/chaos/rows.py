"""Rows that say who wrote them, when and where, so that any torn or stray one shows."""

import numpy as np

SEAT_SHIFT, WRITE_SHIFT = 56, 16


def tags(seat, write, places):
    return (seat << SEAT_SHIFT) + (np.asarray(write, np.int64) << WRITE_SHIFT) + places


def make(tag, width):
    tag = np.asarray(tag)
    return {
        "tag": tag,
        "wide": tag[..., None] + np.arange(width),
        "nested": {"byte": (tag % 251).astype(np.uint8)},
    }


class Rows:
    """What a result's rows say of themselves. Raises unless every leaf of each agrees."""

    def __init__(self, result):
        tag, wide = np.array(result["tag"]), result["wide"]
        assert (wide - tag[..., None] == np.arange(wide.shape[-1])).all(), "a row is torn"
        assert (result["nested"]["byte"] == tag % 251).all(), "a row's leaves differ"
        self.seat = tag >> SEAT_SHIFT
        self.write = (tag & (1 << SEAT_SHIFT) - 1) >> WRITE_SHIFT
        self.place = tag & (1 << WRITE_SHIFT) - 1
        self.tag = tag

    def check_whole_writes(self, oldest, newest):
        """All of a seat's rows are from one write, which lies within that seat's bounds."""
        for seat in np.unique(self.seat):
            writes = np.unique(self.write[self.seat == seat])
            assert len(writes) == 1, f"one result has parts of writes {writes} of seat {seat}"
            assert oldest[seat] <= writes[0], f"write {oldest[seat]} of seat {seat} is lost"
            assert writes[0] <= newest[seat], f"seat {seat} never began write {writes[0]}"
