"""An all-gather between the GPUs of one node, which read each other's memory and write the final layout.

Every rank has a mailbox that the others have mapped: one flag for each program and rank, then two slots for
each program. In a turn, a program puts a chunk in a slot, raises its flag in every mailbox, waits for the
same program on every rank, and reads their slots. Turns use the two slots alternately. That is safe with one
wait a turn: a slot is written again only after a further wait, and a rank arrives there after its reads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from seriatim.kernels.triton.dependent_launch import wait_for_inputs
from seriatim.kernels.triton.launcher import Launcher, cdiv
from seriatim.kernels.triton.tiles import power_of_two

MAX_RANKS = tl.constexpr(8)
# They wait for other GPUs, so all must be running at once, on the smallest GPU too.
_PROGRAMS = tl.constexpr(48)
_SLOT_BYTES = tl.constexpr(8192)
_FLAG_BYTES = tl.constexpr(128)  # For each program: a cache line of its own.
_THREADS = tl.constexpr(256)
VECTOR_BYTES = 16  # A row must be whole vectors.
_VECTOR = tl.constexpr(VECTOR_BYTES // 2)
_CHUNK = tl.constexpr(_SLOT_BYTES.value // 2)
MAILBOX_BYTES: int = _PROGRAMS.value * (_FLAG_BYTES.value + 2 * _SLOT_BYTES.value)

# If $5 is set: store the turn $3 at $1, and wait until $2 has reached it or the host has set $4.
# Turns wrap round, so they are compared by their difference. The host's memory is slow, and seldom read.
SIGNAL_AND_WAIT = tl.constexpr("""{
.reg .pred leave, again;
.reg .b32 seen, spins;
mov.b32 $0, 0;
mov.b32 spins, 0;
setp.eq.s32 leave, $5, 0;
@leave bra DONE;
st.release.sys.global.b32 [$1], $3;
WAIT:
ld.acquire.sys.global.b32 seen, [$2];
sub.s32 seen, seen, $3;
setp.ge.s32 leave, seen, 0;
@leave bra DONE;
add.s32 spins, spins, 1;
and.b32 spins, spins, 1023;
setp.ne.s32 again, spins, 0;
@again bra WAIT;
ld.relaxed.sys.global.b32 seen, [$4];
setp.eq.s32 again, seen, 0;
@again bra WAIT;
DONE:
}""")


@triton.jit
def _meet(mailboxes: tl.tensor, aborted: tl.tensor, turn: int, rank: int, RANKS: tl.constexpr) -> None:
    """A barrier with the same program on every rank. Thread r deals with rank r."""
    peers = tl.arange(0, _THREADS)
    flags = tl.program_id(0) * _FLAG_BYTES
    theirs = tl.load(mailboxes + peers, peers < RANKS, 0) + flags + 4 * rank
    ours = tl.load(mailboxes + rank) + flags + 4 * peers
    operands = [theirs, ours, turn, aborted.to(tl.int64), (peers < RANKS).to(tl.int32)]
    tl.debug_barrier()
    tl.inline_asm_elementwise(SIGNAL_AND_WAIT, "=&r,l,l,r,l,r", operands, tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["num_rows", "row_vectors", "rank"])
def gather_columns(
    own: tl.tensor,
    whole: tl.tensor,
    mailboxes: tl.tensor,
    turns: tl.tensor,
    aborted: tl.tensor,
    num_rows: int,
    row_vectors: int,
    rank: int,
    RANKS: tl.constexpr,
    PEERS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each rank's [rows, width] int16s to [rows, RANKS * width]. `turns` has each program's count."""
    wait_for_inputs(PDL)
    width = row_vectors * _VECTOR
    program = tl.program_id(0)
    turn = tl.load(turns + program)
    peers = tl.arange(0, PEERS)[:, None]
    places = tl.arange(0, _CHUNK)
    for start in range(program * _CHUNK, num_rows * width, tl.num_programs(0) * _CHUNK):
        turn += 1
        slot = _PROGRAMS * _FLAG_BYTES + (2 * program + (turn & 1)) * _SLOT_BYTES
        at = start + places
        live = at < num_rows * width
        outgoing = tl.multiple_of((tl.load(mailboxes + rank) + slot).to(own.dtype), 16)
        tl.store(outgoing + places, tl.load(own + at, live), live)
        _meet(mailboxes, aborted, turn, rank, RANKS)
        incoming = tl.multiple_of(
            (tl.load(mailboxes + peers, peers < RANKS, 0) + slot).to(own.dtype), (16, 16)
        )
        wanted = (peers < RANKS) & live[None, :]
        values = tl.load(incoming + places[None, :], wanted, volatile=True)
        targets = (at // width).to(tl.int64) * (RANKS * width) + at % width
        tl.store(whole + targets[None, :] + peers * width, values, wanted)
    tl.store(turns + program, turn)


class PeerGather:
    """Launches that kernel for one rank. `aborted` is an int32 in pinned memory: while set, no wait lasts."""

    def __init__(self, kernels: Launcher, rank: int, mailboxes: list[int], aborted: Tensor) -> None:
        self._kernels = kernels
        self._rank = rank
        self._mailboxes = torch.tensor(mailboxes, dtype=torch.int64).to(kernels.device)
        self._turns = torch.zeros(_PROGRAMS.value, dtype=torch.int32, device=kernels.device)
        self._aborted = aborted

    def __call__(self, own: Tensor, whole: Tensor) -> None:
        ranks = len(self._mailboxes)
        rows = len(own)
        row_bytes = own.shape[1] * own.element_size()
        self._kernels.launch(
            gather_columns,
            (min(_PROGRAMS.value, cdiv(own.nbytes, _SLOT_BYTES.value)),),
            *(own.view(torch.int16), whole.view(torch.int16), self._mailboxes, self._turns, self._aborted),
            *(rows, row_bytes // VECTOR_BYTES, self._rank),
            RANKS=ranks,
            PEERS=power_of_two(ranks),
            num_warps=_THREADS.value // 32,
            num_stages=1,
        )
