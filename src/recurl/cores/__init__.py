"""Memory cores: `initial_state` and `step` define one, and `unroll` runs it over time."""

from recurl.cores.base import Core, Memoryless, State
from recurl.cores.check import check_core
from recurl.cores.delta import Delta
from recurl.cores.linear import LRU, MinGRU
from recurl.cores.mixed import Mixed
from recurl.cores.recurrent import GRU, LSTM, RNN
from recurl.cores.transformer import Transformer

__all__ = [
    "GRU",
    "LRU",
    "LSTM",
    "RNN",
    "Core",
    "Delta",
    "Memoryless",
    "MinGRU",
    "Mixed",
    "State",
    "Transformer",
    "check_core",
]
