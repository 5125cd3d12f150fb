"""The native function that goes through a table of kernels, and the one in which other threads help it.

An entry of the table is a kernel, its arguments, a range of items, and the number of pieces to share that out in. For
a shared entry the leader puts a ticket on a board: the entry's number and the range of pieces that nobody has taken.
The leader takes pieces from the front and helpers from the back, so that each tends to meet the same memory again.
The leader never waits for a helper to come, only for a piece that one has taken.
"""

from __future__ import annotations

from typing import NamedTuple

from aiograd._capture.native.ir import ITEMS_OFFSET

# On cache lines of their own: the ticket; the pieces done and whether one failed; the table and slots; the dismissal.
BOARD_WORDS, DISMISSED = 32, 24
_SPINS_BETWEEN_YIELDS = 1024
_MOST_IDLE_SPINS = 1 << 20  # a millisecond or two, after which a helper goes unasked

_WORK = """
define internal i1 @NAME.work(ptr %board, i1 %leads) nounwind {
entry:
  %ticket = load atomic i64, ptr %board acquire, align 8
  %back = and i64 %ticket, 1048575
  %upper = lshr i64 %ticket, 20
  %front = and i64 %upper, 1048575
  %any = icmp ult i64 %front, %back
  br i1 %any, label %claim, label %none
claim:
  %change = select i1 %leads, i64 1048576, i64 -1
  %new = add i64 %ticket, %change
  %outcome = cmpxchg ptr %board, i64 %ticket, i64 %new acq_rel acquire
  %won = extractvalue {i64, i1} %outcome, 1
  br i1 %won, label %run, label %end
run:
  %last = sub i64 %back, 1
  %piece = select i1 %leads, i64 %front, i64 %last
  %next = add i64 %piece, 1
  %number = lshr i64 %ticket, 40
  %table.at = getelementptr i64, ptr %board, i64 16
  %table = load ptr, ptr %table.at
  %slots.at = getelementptr i64, ptr %board, i64 17
  %slots = load ptr, ptr %slots.at
  %entry.at = getelementptr %Entry, ptr %table, i64 %number
  UNPACK
  %items = sub i64 %stop, %start
  %low = mul i64 %items, %piece
  %high = mul i64 %items, %next
  %low.share = udiv i64 %low, %pieces
  %high.share = udiv i64 %high, %pieces
  %from = add i64 %start, %low.share
  %to = add i64 %start, %high.share
  %failed = call i32 %kernel(ptr %args, ptr %slots, i64 %from, i64 %to)
  %wide = zext i32 %failed to i64
  %flag = shl i64 %wide, 32
  %report = or i64 %flag, 1
  %done.at = getelementptr i64, ptr %board, i64 8
  %before = atomicrmw add ptr %done.at, i64 %report release
  br label %end
end:
  ret i1 true
none:
  ret i1 false
}

define internal void @NAME.idle(i64 %spins, ptr %yield) nounwind {
entry:
  %phase = and i64 %spins, SPIN_MASK
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %give, label %end
give:
  %ignored = call i32 %yield()
  br label %end
end:
  ret void
}
"""
_UNPACK = """%fields = load %Entry, ptr %entry.at
  %kernel = extractvalue %Entry %fields, 0
  %args = extractvalue %Entry %fields, 1
  %start = extractvalue %Entry %fields, 2
  %stop = extractvalue %Entry %fields, 3
  %pieces = extractvalue %Entry %fields, 4"""

_LEAD = """
define i32 @NAME(ptr %table, i64 %count, ptr %list, ptr %board, ptr %yield) nounwind {
entry:
  %slots.in = getelementptr i8, ptr %list, i64 ITEMS_OFFSET
  %slots = load ptr, ptr %slots.in
  %alone = icmp eq ptr %board, null
  %done.at = getelementptr i64, ptr %board, i64 8
  br i1 %alone, label %each, label %announce
announce:
  %table.at = getelementptr i64, ptr %board, i64 16
  store ptr %table, ptr %table.at
  %slots.at = getelementptr i64, ptr %board, i64 17
  store ptr %slots, ptr %slots.at
  br label %each
each:
  %number = phi i64 [0, %entry], [0, %announce], [%following, %next]
  %entry.at = getelementptr %Entry, ptr %table, i64 %number
  UNPACK
  %whole = icmp eq i64 %pieces, 1
  %direct = or i1 %whole, %alone
  br i1 %direct, label %call, label %share
call:
  %own = call i32 %kernel(ptr %args, ptr %slots, i64 %start, i64 %stop)
  br label %next
share:
  store atomic i64 0, ptr %done.at monotonic, align 8
  %shifted = shl i64 %number, 40
  %ticket = or i64 %shifted, %pieces
  store atomic i64 %ticket, ptr %board release, align 8
  br label %work
work:
  %worked = call i1 @NAME.work(ptr %board, i1 true)
  br i1 %worked, label %work, label %wait
wait:
  %spins = phi i64 [1, %work], [%more, %idle]
  %report = load atomic i64, ptr %done.at acquire, align 8
  %done = and i64 %report, 4294967295
  %all = icmp eq i64 %done, %pieces
  br i1 %all, label %shared, label %idle
idle:
  call void @NAME.idle(i64 %spins, ptr %yield)
  %more = add i64 %spins, 1
  br label %wait
shared:
  %flags = lshr i64 %report, 32
  %joint = trunc i64 %flags to i32
  br label %next
next:
  %failed = phi i32 [%own, %call], [%joint, %shared]
  %following = add i64 %number, 1
  %left = icmp slt i64 %following, %count
  %sound = icmp eq i32 %failed, 0
  %goes = and i1 %left, %sound
  br i1 %goes, label %each, label %end
end:
  ret i32 %failed
}
"""

_HELP = """
define void @NAME(ptr %board, ptr %yield) nounwind {
entry:
  %over.at = getelementptr i64, ptr %board, i64 DISMISSED
  br label %work
work:
  %spins = phi i64 [1, %entry], [1, %work], [%more, %idle]
  %worked = call i1 @NAME.work(ptr %board, i1 false)
  br i1 %worked, label %work, label %idle
idle:
  call void @NAME.idle(i64 %spins, ptr %yield)
  %more = add i64 %spins, 1
  %over = load atomic i64, ptr %over.at monotonic, align 8
  %wanted = icmp eq i64 %over, 0
  %patient = icmp slt i64 %spins, MOST_IDLE
  %stays = and i1 %wanted, %patient
  br i1 %stays, label %work, label %end
end:
  ret void
}
"""


class Driver(NamedTuple):
    """The leader's function, or a helper's."""

    leads: bool

    def source(self, name: str) -> tuple[str, set[str]]:
        text = (_WORK + (_LEAD if self.leads else _HELP)).replace("UNPACK", _UNPACK).replace("NAME", name)
        numbers = dict(ITEMS_OFFSET=ITEMS_OFFSET, SPIN_MASK=_SPINS_BETWEEN_YIELDS - 1, MOST_IDLE=_MOST_IDLE_SPINS)
        for word, number in {**numbers, "DISMISSED": DISMISSED}.items():
            text = text.replace(word, str(number))
        return text, {"%Entry = type {ptr, ptr, i64, i64, i64}"}
