from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

from torch import Tensor

from ferry_ep._formats import ScalesAndPayload
from ferry_ep._rank import PlanRequest
from ferry_ep._results import Ready

__version__: str
SEGMENT_FUNCTIONS: tuple[int, int]

# The raw stream to run on, and the SM budget, or 0 for the group's own.
LaunchConfig: TypeAlias = tuple[int, int]
# The rows to send, the tensor that receives them, and the same for their scales.
Rows: TypeAlias = tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]

def invited_rank(invitation: str) -> tuple[int, int]: ...
def this_host() -> int: ...
def private_stream(gpu: int) -> int: ...
def offer_address() -> str: ...
def join(
    rendezvous: Any, options: Any, gpu: tuple[int, int] | None, allocate: Callable[[int], Tensor]
) -> NativeGroup: ...

class Block:
    address: int
    def offer(self, is_offered: bool) -> None: ...

class Arena:
    address: int
    bytes: int
    def take(self, bytes: int) -> Block | None: ...
    def is_safe(self) -> bool: ...
    def withdraw(self) -> None: ...

class State:
    masked: list[int]
    has_failed: bool
    has_reported: bool
    is_awaited: bool
    is_suspended: bool

class NativeGroup:
    nodes: list[int]
    sms: int
    most_sms: int
    first_step: int
    library_ns: int
    def begin_rehearsal(self) -> int: ...
    def play_peers(self) -> None: ...
    def barrier(self, launch: LaunchConfig) -> None: ...
    def refuse(self, launch: LaunchConfig) -> None: ...
    def synchronize(self, launch: LaunchConfig) -> None: ...
    def check(self) -> None: ...
    def recover(self, launch: LaunchConfig, step: int) -> int: ...
    def set_masked(self, launch: LaunchConfig, ranks: list[int], to: bool) -> None: ...
    def state(self) -> State: ...
    def query_mask(self, launch: LaunchConfig, mask: Tensor) -> None: ...
    def invite(self, rank: int) -> str: ...
    def admit(self, launch: LaunchConfig, step: int) -> list[int]: ...
    def remove(self, launch: LaunchConfig, ranks: Sequence[int]) -> None: ...
    def waits(self, launch: LaunchConfig) -> list[float]: ...
    def straggler(self, launch: LaunchConfig) -> tuple[int, float] | None: ...
    def suspend(self, launch: LaunchConfig, lent: int) -> None: ...
    def resume(self, launch: LaunchConfig) -> None: ...
    def arena(self) -> Arena | None: ...
    def memory(self) -> list[tuple[str, int]]: ...
    def is_in_graph(self) -> bool: ...
    def is_lent(self, tensor: Tensor) -> bool: ...
    def close(self, timeout: float) -> None: ...

class Padding:
    UNTOUCHED: ClassVar[Padding]
    ZERO_GAPS: ClassVar[Padding]
    ZERO_ALL: ClassVar[Padding]

class SumOrder:
    BY_RANK: ClassVar[SumOrder]
    BY_SLOT: ClassVar[SumOrder]
    WITHOUT_NODES: ClassVar[SumOrder]
    ONCE: ClassVar[SumOrder]

class Counted:
    rows: int
    def __init__(self, native: NativeGroup, launch: LaunchConfig, request: PlanRequest) -> None: ...

class Plan:
    tokens: int
    topk: int
    rows: int
    held: int
    counts: list[int] | None
    def __init__(
        self,
        native: NativeGroup,
        launch: LaunchConfig,
        request: PlanRequest,
        counted: Counted | None,
        rows: Rows,
        padding: Padding,
        *,
        source_end: Tensor | None = None,
        topk_idx: Tensor | None = None,
        rows_per_expert: Tensor | None = None,
        weights: Tensor | None = None,
        expert_end: tuple[Tensor, int] | None = None,
        expert_load: Tensor | None = None,
        sent_idx: Tensor | None = None,
        extras: ScalesAndPayload | None = None,
    ) -> None: ...
    @staticmethod
    def count(
        native: NativeGroup, launch: LaunchConfig, topk_idx: Tensor, outputs: Sequence[Tensor]
    ) -> None: ...
    def copy(self, launch: LaunchConfig, tables: Sequence[tuple[str, Tensor]]) -> None: ...
    def dispatch(self, launch: LaunchConfig, rows: Rows, padding: Padding) -> None: ...
    def combine(
        self,
        launch: LaunchConfig,
        input: Tensor,
        output: Tensor,
        weights: Tensor | None,
        biases: Sequence[Tensor],
        order: SumOrder,
        slot_rows: Tensor | None = None,
        is_fp8: bool = False,
    ) -> None: ...
    def move_weights(
        self, launch: LaunchConfig, input: Tensor, output: Tensor, is_back: bool
    ) -> None: ...

def gather_routing(
    native: NativeGroup,
    launch: LaunchConfig,
    choices: Tensor,
    experts: int | None,
    ids: Tensor,
    weights: tuple[Tensor, bool, Tensor] | None,
) -> None: ...
def dispatch_probs(plan: Plan, launch: LaunchConfig, probs: Tensor, by_row: Tensor) -> None: ...
def combine_probs(plan: Plan, launch: LaunchConfig, by_row: Tensor, probs: Tensor) -> None: ...
def summarize_plan(plan: Plan, launch: LaunchConfig, outputs: Sequence[Tensor]) -> None: ...

class Cast:
    FP8: ClassVar[Cast]
    FP8_POWER_OF_TWO: ClassVar[Cast]
    FP8_UE8M0: ClassVar[Cast]
    MXFP8: ClassVar[Cast]
    NVFP4: ClassVar[Cast]
    MXFP4: ClassVar[Cast]

class ScaleLayout:
    ROWS: ClassVar[ScaleLayout]
    COLUMNS: ClassVar[ScaleLayout]
    TILES: ClassVar[ScaleLayout]

class InFlight:
    def receive(self, launch: LaunchConfig) -> None: ...

class LowLatencyPlan:
    def combine(
        self,
        launch: LaunchConfig,
        input: Tensor,
        topk_idx: Tensor | None,
        weights: Tensor,
        *,
        output: Tensor,
        wait_ns: Tensor | None,
        is_split: bool,
        is_fp8: bool = False,
        ready: Ready | None = None,
    ) -> InFlight | None: ...

def low_latency_dispatch(
    group: NativeGroup,
    launch: LaunchConfig,
    input: Tensor,
    topk_idx: Tensor,
    *,
    max_tokens: int,
    experts: int,
    output: Tensor,
    extras: ScalesAndPayload | None,
    rows_per_expert: Tensor,
    source_token: Tensor,
    source_range: Tensor,
    expert_load: Tensor | None,
    wait_ns: Tensor | None,
    is_split: bool,
    arrived: Tensor | None = None,
) -> tuple[LowLatencyPlan, InFlight | None]: ...

class ExpertMap:
    def __init__(self, num_experts: int, slots: Sequence[Sequence[int]]) -> None: ...
    @staticmethod
    def in_order(num_experts: int, ranks: int) -> ExpertMap: ...
    @staticmethod
    def balanced(load: Sequence[float], nodes: Sequence[int], spare_slots: int) -> ExpertMap: ...
    @staticmethod
    def from_json(text: str) -> ExpertMap: ...
    def to_json(self) -> str: ...
    @property
    def num_experts(self) -> int: ...
    @property
    def slots(self) -> list[list[int]]: ...
    @property
    def slots_per_rank(self) -> int: ...

class Placement:
    def __init__(self, native: NativeGroup, launch: LaunchConfig, map: ExpertMap) -> None: ...
    def set(self, launch: LaunchConfig, map: ExpertMap) -> None: ...
    def place(self, launch: LaunchConfig, topk_idx: Tensor, slot_idx: Tensor) -> None: ...

def move_experts(
    native: NativeGroup,
    launch: LaunchConfig,
    old: ExpertMap,
    new: ExpertMap,
    weights: Tensor,
    moved: Tensor,
) -> None: ...
def balance(
    native: NativeGroup,
    launch: LaunchConfig,
    topk_idx: Tensor,
    experts: int,
    outputs: Sequence[Tensor],
) -> None: ...
def move_copies(
    native: NativeGroup,
    launch: LaunchConfig,
    mapping: Tensor,
    experts: int,
    originals: Tensor,
    copies: Tensor,
    is_back: bool,
) -> None: ...
